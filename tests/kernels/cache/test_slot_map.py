import random

import pytest
import torch

from shardwright.kernels.cache import slot_map as slot_map_module
from shardwright.kernels.cache.policy import CLOCK_MASK, MAX_AGE, get_ages
from shardwright.kernels.cache.slot_map import SlotMap
from support.cache_slot_checks import check_matches_reference, create_tiers, run_step

CPU = torch.device("cpu")


@pytest.fixture
def small_scans(monkeypatch):
    monkeypatch.setattr(slot_map_module, "MIN_SCAN_SIZE", 1)
    monkeypatch.setattr(slot_map_module, "SCAN_SLOTS_PER_INDEX", 1)


@pytest.mark.parametrize("seed", range(12))
def test_slot_map_agrees_with_a_dictionary(seed, request):
    if seed % 2:
        request.getfixturevalue("small_scans")
    generator = random.Random(seed)
    row_count, slot_count = generator.randint(1, 300), generator.randint(1, 80)
    slot_map = SlotMap(row_count, slot_count, CPU)
    slot_map.step_count = generator.choice([0, CLOCK_MASK - 30])
    ((host, cache),) = tiers = create_tiers(slot_map, [1])
    values, slot_of_row, batches = host.view(-1).tolist(), {}, []
    for _ in range(80):
        rows = [int(row_count * generator.random() ** 2) for _ in range(generator.randint(1, 40))]
        protected_batches = batches[len(batches) - generator.randint(0, min(len(batches), 2)) :]
        protected_rows = {row for batch in [*protected_batches, rows] for row in batch} & slot_of_row.keys()
        missed_rows = sorted(set(rows) - slot_of_row.keys())
        slots, fetched, evicted, overflow = run_step(
            slot_map, tiers, torch.tensor(rows), len(protected_batches), sum(map(len, protected_batches))
        )
        batches.append(rows)
        if overflow:
            assert len(protected_rows) + len(missed_rows) > slot_count
            assert fetched == evicted == []
            continue
        assert (fetched, evicted) == (missed_rows, sorted(set(evicted) - protected_rows))
        for row in evicted:
            del slot_of_row[row]
        for row, slot in zip(rows, slots):
            assert slot_of_row.setdefault(row, slot) == slot
            assert cache[slot] == values[row]
            cache[slot] = values[row] = generator.randrange(2**20)
        assert len(set(slot_of_row.values())) == len(slot_of_row) == int((slot_map.row_of_slot >= 0).sum())
    slot_map.copy_rows(tiers, slot_map.row_of_slot, None, to_host=True)
    assert host.view(-1).tolist() == values


def test_age_of_an_unused_row_does_not_wrap_around():
    slot_map = SlotMap(10, 2, CPU)
    run_step(slot_map, [], torch.tensor([0]))
    for _ in range(8):
        slot_map.step_count += MAX_AGE - 1
        run_step(slot_map, [], torch.tensor([1]))
        assert MAX_AGE <= get_ages(slot_map.slot_histories[0], slot_map.clock) <= 2 * MAX_AGE


@pytest.mark.parametrize(
    ("row_count", "slot_count", "max_index_count", "first_step"),
    [(70_001, 2500, 2100, 0), (50, 33, 40, CLOCK_MASK - 4)],
)
@pytest.mark.parametrize("has_small_scans", [False, True])
def test_triton_matches_torch(
    triton_device, request, row_count, slot_count, max_index_count, first_step, has_small_scans
):
    from shardwright.kernels.cache.slot_map_cuda import TritonSlotMap

    if has_small_scans:
        request.getfixturevalue("small_scans")
    slot_map = TritonSlotMap(row_count, slot_count, triton_device)
    check_matches_reference(slot_map, 12, max_index_count, first_step=first_step)
