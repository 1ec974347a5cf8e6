"""Checks of a slot map against a dictionary, and of Triton's against torch's."""

import random

import torch

from shardwright.kernels.cache.slot_map import SlotMap, TierPair


def run_step(slot_map, tiers, rows, protected_steps=0, protected_rows=0, use_count=1):
    """Returns the rows' slots, the fetched rows, the evicted rows, and whether the batch overflowed."""
    admission = slot_map.select_victims(rows, protected_steps, protected_rows, use_count)
    fetched = admission.fetch_rows[: int(admission.fetch_count)].tolist()
    evicted = admission.evict_rows[: int(admission.evict_count)].tolist()
    slot_map.copy_rows(tiers, admission.evict_rows, admission.evict_count, to_host=True)
    slot_map.install_rows(admission)
    slot_map.copy_rows(tiers, admission.fetch_rows, admission.fetch_count, to_host=False)
    slots = torch.empty_like(rows, dtype=torch.int32)
    slot_map.translate_rows(rows, slots)
    return slots.tolist(), fetched, evicted, bool(admission.overflow)


def create_tiers(slot_map, widths):
    return [
        TierPair(
            torch.arange(slot_map.row_count * width, device=slot_map.device).int().view(-1, width),
            torch.zeros(slot_map.slot_count, width, dtype=torch.int32, device=slot_map.device),
        )
        for width in widths
    ]


def check_matches_reference(slot_map, step_count, max_index_count, widths=(1, 12), first_step=0):
    """Every result and all state must equal the torch implementation's."""
    row_count, device, generator = slot_map.row_count, slot_map.device, random.Random(0)
    slot_maps = [slot_map, SlotMap(row_count, slot_map.slot_count, device)]
    tiers = [create_tiers(slot_map, widths) for _ in slot_maps]
    for each_map in slot_maps:
        each_map.set_table_offsets([0, row_count // 7, row_count // 7, row_count // 2, row_count - 1])
        each_map.step_count = first_step
    torch.manual_seed(0)
    for step in range(step_count):
        index_count = generator.choice([1, max_index_count // 7, max_index_count // 2, max_index_count])
        rows = (torch.rand(index_count, device=device) ** 3 * row_count).long() * 31 % row_count
        rows[0] = generator.choice([-1, row_count, row_count - 1])
        rows = rows.to(generator.choice([torch.int32, torch.int64]))
        protected_steps = generator.randrange(3)
        options = protected_steps, protected_steps * max_index_count, int(step % 5 != 3)
        actual, expected = (run_step(*pair, rows, *options) for pair in zip(slot_maps, tiers))
        assert actual == expected, step
        for pair in (pair for own_tiers in tiers for pair in own_tiers):
            pair.cache.add_(1)
        for name in ("slot_of_row", "row_of_slot", "slot_histories", "table_counts", "row_bitmaps", "segment_counts"):
            assert torch.equal(*(getattr(each_map, name) for each_map in slot_maps)), (step, name)
        assert torch.equal(*(each_map.policy.event_counts for each_map in slot_maps)), step
        if step == step_count // 2:  # Old enough for the next scan to clamp every age.
            for each_map in slot_maps:
                each_map.step_count += 2**23
    torch.testing.assert_close(*tiers, atol=0, rtol=0)
