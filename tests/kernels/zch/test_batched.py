"""`TableBatchedZch` against one of TorchRec's modules for each table."""

import random
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec import JaggedTensor
from torchrec.modules import mc_modules

from shardwright.kernels.dense.chunks import collect_tensors
from shardwright.kernels.zch import backends, slots
from shardwright.kernels.zch.arrays import EMPTY, get_offsets
from shardwright.kernels.zch.batched import TableBatchedZch
from shardwright.kernels.zch.ops import ZchOps
from shardwright.kernels.zch.scores import POLICIES
from shardwright.kernels.zch.slot_table import SlotTable
from tests.kernels.triton_compilation import run_without_interpreter
from tests.kernels.zch.conftest import needs_gpu

CPU = torch.device("cpu")
MCH = mc_modules.MCHManagedCollisionModule
FILTERS = [
    *[None] * 4,
    mc_modules.average_threshold_filter,
    partial(mc_modules.dynamic_threshold_filter, threshold_skew_multiplier=0.8),
]
ID_TRANSFORMS = [
    lambda ids: ids,
    lambda ids: 50 - ids,
    lambda ids: ids << 40,
    lambda ids: ids * 0x2545F4914F6CDD1D,
    lambda ids: EMPTY - ids,
    lambda ids: ids - EMPTY - 1,
]
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def make_features(ids):
    offsets = torch.tensor([0, len(ids)], device=ids.device)  # FBGEMM's CPU build cannot derive them on CUDA.
    return {"f": JaggedTensor(ids, lengths=offsets[1:], offsets=offsets)}


def draw_settings(rng, filters=FILTERS):
    policy, options = rng.choice(POLICIES), {"threshold_filtering_func": rng.choice(filters)}
    if policy is not mc_modules.LFU_EvictionPolicy:
        options["decay_exponent"] = rng.choice([1.0, 1.0, 1.0, 0.5, 1.7, 0.01, 0.0, 1, 2, 2.0, 3.0, 60.0])
    return {
        "zch_size": rng.choice([1, 2, 7, 40, 300, 3000]),
        "eviction_policy": policy(**options),
        "eviction_interval": rng.choice([1, 1, 1, 2, 2, 3, 3, 5, 5, 2000]),
        "output_global_offset": rng.choice([0, 1000]),
    }


def build_batched(modules, device, **limits):
    """Table i has the features i and `len(modules) + i`, and its rows start at 10,000 x i."""
    row_offsets = {name: 10_000 * index for index, name in enumerate(modules)}
    return TableBatchedZch(modules, 2 * list(modules), row_offsets, device, **limits)


def split_evictions(batched, evictions):
    """Return {table: (rows, admitted ids, evicted ids)}."""
    results = {}
    for admissions, first_table, _ in evictions or ():
        for table, (start, stop) in enumerate(zip(admissions.offsets, admissions.offsets[1:])):
            assert (admissions.tables[start:stop] == table).all()
            columns = admissions.rows, admissions.admitted_ids, admissions.evicted_ids
            if start < stop:
                results[batched.names[first_table + table]] = [column[start:stop] for column in columns]
    return results


def get_ids_by_slot(module):
    columns = slots.get_columns(module)
    return columns["ids"][columns["slots"].argsort()]


def compare_with_torchrec(device, seed, step_count=12):
    rng = random.Random(seed)
    settings = {f"t{index}": draw_settings(rng) for index in range(rng.choice([1, 2, 5, 9]))}
    if seed % 3 == 0:  # The common case: tables that differ only in size.
        shared = {key: settings["t0"][key] for key in ("eviction_policy", "eviction_interval")}
        settings = {name: table | shared for name, table in settings.items()}
    references, modules = ({name: MCH(device=device, **table) for name, table in settings.items()} for _ in range(2))
    first_step = rng.choice([0, 0, 2**24 - 5, 2**30])
    for name in settings:
        offset = rng.choice([0, 0, 3])
        for module in (references[name], modules[name]):
            module._current_iter_tensor += first_step + offset
        references[name]._init_history_buffers(make_features(torch.arange(10_000)))  # So that it never overflows.
    limits = {"max_pass_slots": rng.choice([350, 10**6]), "max_pass_entries": rng.choice([400, 10**6, 10**6])}
    batched, names, statistics = build_batched(modules, device, **limits), list(settings), Counter()
    batched.history.max_bytes = rng.choice([0, 5000, 10**9])
    transform, max_id_count = rng.choice(ID_TRANSFORMS), rng.choice([3, 50, 600])
    for step in range(step_count):
        torch.manual_seed(seed * 100 + step)
        spreads = [table["zch_size"] * rng.choice([1, 4, 50]) + 1 for table in settings.values()]
        sizes = torch.tensor([rng.randint(1, max_id_count) for _ in names])
        tables = torch.arange(len(names)).repeat_interleave(sizes)
        tables = tables[torch.randperm(len(tables))] if step % 2 else tables
        ids = transform((torch.rand(len(tables)) ** 3 * torch.tensor(spreads)[tables]).long() + step).to(device)
        feature_indices = (tables + len(names) * (torch.arange(len(tables)) // 7 % 2)).int().to(device)
        counts = torch.randint(1, 5, ids.shape, dtype=torch.int32).to(device) if rng.random() < 0.5 else None
        for name in names:
            modules[name].train(references[name].train(rng.random() < 0.9).training)
        actual_evictions = split_evictions(batched, batched.record(ids, feature_indices, counts))
        rows = batched.lookup(ids, feature_indices, counts)
        for table, (name, reference) in enumerate(references.items()):
            mask, shift = (tables == table).to(device), 10_000 * table - settings[name]["output_global_offset"]
            repeats, old_ids = 1 if counts is None else counts[mask], get_ids_by_slot(reference)
            expected_slots = reference(make_features(ids[mask].repeat_interleave(repeats)))["f"].values()
            evicted_slots = reference.evict()
            evicted_slots = ids[:0] if evicted_slots is None else evicted_slots
            local_slots = evicted_slots - settings[name]["output_global_offset"]
            assert_equal(
                (
                    rows[mask].repeat_interleave(repeats),
                    actual_evictions.get(name, [ids[:0]] * 3),
                    dict(modules[name].state_dict()),
                ),
                (
                    expected_slots + shift,
                    [evicted_slots + shift, get_ids_by_slot(reference)[local_slots], old_ids[local_slots]],
                    dict(reference.state_dict()),
                ),
                msg=lambda text, context=(seed, step, name): f"{context}: {text}",
            )
            miss_slot = settings[name]["output_global_offset"] + settings[name]["zch_size"] - 1
            statistics[name, 0] += len(expected_slots)
            statistics[name, 1] += int((expected_slots == miss_slot).sum())
            statistics[name, 2] += int((old_ids[local_slots] != EMPTY).sum())
            statistics[name, 3] += len(evicted_slots)
    actual = np.column_stack([batched.arrays.statistics.cpu().numpy(), batched.admission_counts])
    assert actual.tolist() == [[statistics[name, column] for column in range(4)] for name in batched.names]


def test_slots_evictions_state_and_statistics_equal_torchrecs(device, backend_name, monkeypatch):
    is_interpreted = backend_name == "triton" and device.type == "cpu"
    for seed in range(7 if is_interpreted else 45):
        monkeypatch.setattr(ZchOps, "max_sorted_scores", 0 if seed % 2 else 2**20)
        monkeypatch.setattr(ZchOps, "sample_size", 100)
        compare_with_torchrec(device, seed, 6 if is_interpreted else 12)


@pytest.mark.parametrize("level_count", [1, 3, 10**12])
@pytest.mark.parametrize("is_sample_misleading", [False, True])
def test_select_lowest_returns_tails_of_stable_descending_sorts(
    device, backend_name, level_count, is_sample_misleading
):
    sizes, counts = np.array([3000, 2, 5000, 40, 1000]), np.array([30, 5, 1200, 0, 1000])
    offsets, ops = get_offsets(sizes), build_batched({"a": MCH(2, device, POLICIES[0](), 1)}, device)._ops
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(-level_count, level_count, (offsets[-1],), generator=generator).to(device)
    ops = type(ops)()
    ops.max_sorted_scores, ops.sample_size = 0, -(-len(scores) // 3)
    if is_sample_misleading:
        scores[::3] = -level_count - 1
    lowest, lowest_offsets = ops.select_lowest(scores, offsets, counts)
    for table, count in enumerate(np.minimum(counts, sizes).tolist()):
        table_scores = scores[offsets[table] : offsets[table + 1]]
        expected = table_scores.argsort(descending=True, stable=True).flip(0)
        actual = lowest[lowest_offsets[table] : lowest_offsets[table + 1]].flip(0) - offsets[table]
        if backend_name == "numba" and count:
            from shardwright.kernels.zch.eviction_cpu import select_lowest

            actual = torch.from_numpy(select_lowest(table_scores.numpy(), count))
        assert len(actual) >= count
        assert torch.equal(actual, expected[: len(actual)])


def test_one_table_replaces_torchrecs_module():
    filters = [*FILTERS, partial(mc_modules.probabilistic_threshold_filter, per_id_probability=0.4)]
    for seed in range(30):
        rng = random.Random(seed)
        hashing = rng.choice([{}, {"input_hash_func": lambda ids, size: ids % size, "input_hash_size": 501}])
        settings = draw_settings(rng, filters[-3:]) | hashing
        modules = [module_type(device=CPU, **settings) for module_type in (MCH, SlotTable)]
        for step in range(12):
            ids, is_collected, results = torch.randint(4 * settings["zch_size"], (60,)), rng.random() < 0.8, []
            for module in modules:
                torch.manual_seed(step)
                remapped = module(make_features(ids))["f"].values()
                results.append((remapped, module.evict() if is_collected else None, dict(module.state_dict())))
            assert_equal(*results)


def build_uniform(table_count, device, interval=3):
    policies = [POLICIES[index % 3]() for index in range(table_count)]
    modules = {f"t{index}": MCH(50, device, policy, interval) for index, policy in enumerate(policies)}
    return build_batched(modules, device)


def draw_batch(batched, device, id_count=5000, max_id=10**6):
    feature_indices = torch.randint(len(batched.names), (id_count,), dtype=torch.int32, device=device)
    return torch.randint(max_id, (id_count,), device=device), feature_indices


def test_the_number_of_calls_does_not_depend_on_the_number_of_tables(device, backend_name):
    if backend_name == "triton" and device.type == "cpu":
        pytest.skip("Triton's interpreter makes Python calls for each block.")
    call_counts = Counter()
    for table_count in (6, 6, 200):  # The first pass compiles.
        batched = build_uniform(table_count, device)
        batches, call_counts[table_count] = [draw_batch(batched, device) for _ in range(6)], 0
        sys.setprofile(lambda *_, key=table_count: call_counts.update([key]))
        try:
            for batch in batches:
                batched.record(*batch)
                batched.lookup(*batch)
        finally:
            sys.setprofile(None)
    assert call_counts[200] == call_counts[6]


@needs_gpu
def test_ids_stay_on_the_gpu_and_only_evictions_synchronize():
    class NoCopiesToHost(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if any(tensor.is_cuda for tensor in collect_tensors(args)):
                assert all(tensor.is_cuda or tensor.numel() < 10 for tensor in collect_tensors(result)), operation
            return result

    device = torch.device("cuda", 0)
    assert type(backends.get_backend(device).ops).__name__ == "CudaZchOps"
    batched = build_uniform(5, device)
    batches = [draw_batch(batched, device) for _ in range(9)]
    try:
        for step, batch in enumerate(batches, 1):
            torch.cuda.set_sync_debug_mode("error" if step > 1 and step % 3 else "default")
            with NoCopiesToHost():
                assert (batched.record(*batch) is None) == bool(step % 3)
                assert batched.lookup(*batch).is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_gpu_without_triton_gets_the_torch_primitives(monkeypatch):
    monkeypatch.setitem(sys.modules, "shardwright.kernels.compiling.lanes_cuda", None)
    with pytest.warns(UserWarning, match="Triton failed"):
        assert type(backends.get_backend.__wrapped__(torch.device("cuda", 7)).ops) is ZchOps


@pytest.mark.parametrize("sizes", [[8, 300, 300], [0, 0, 300, 5], [300, 0, 0, 0]])
@pytest.mark.parametrize("interval", [1, 2])
def test_every_id_is_considered_whatever_the_batch_sizes(device, sizes, interval):
    def count_admitted(module_type, policy, grows=False):
        module = module_type(1000, device, policy, interval)
        for ids in torch.arange(sum(sizes) + 1, device=device).split([*sizes, 1, 0]):
            if grows:
                slots.grow_history(module, len(ids))
            module(make_features(ids))
        return int((slots.get_columns(module)["ids"] < sum(sizes)).sum())

    lru, passes_all = mc_modules.LRU_EvictionPolicy, partial(FILTERS[-1], threshold_skew_multiplier=0)
    assert count_admitted(SlotTable, lru(threshold_filtering_func=passes_all)) == sum(sizes)
    assert count_admitted(MCH, lru(), grows=True) == sum(sizes)
    if sizes[0] < 300:
        assert count_admitted(MCH, lru()) < 100


def test_the_history_holds_only_pending_ids_and_merges_repeats_at_its_limit():
    def count_entries(batched):
        return sum(len(chunk.ids) for chunk in batched.history.chunks)

    batched, entry_counts = build_uniform(2, CPU, interval=4), []
    for id_count in [10, 1000, 10, 990, 10]:
        batched.record(*draw_batch(batched, CPU, id_count))
        entry_counts.append(count_entries(batched))
    assert entry_counts == [10, 1010, 1020, 0, 10]
    batched.history.max_bytes = 5000
    batched.record(*draw_batch(batched, CPU, 1000, max_id=5))
    assert count_entries(batched) == 10 + 2 * 5


def test_an_exported_history_resumes_in_other_modules(device):
    rng = random.Random(0)
    settings = {f"t{index}": draw_settings(rng) | {"eviction_interval": index + 1} for index in range(4)}
    source, target = ({name: MCH(device=device, **table) for name, table in settings.items()} for _ in range(2))
    original, resumed = (build_batched(modules, device, max_pass_entries=30) for modules in (source, target))
    for _ in range(7):
        original.record(*draw_batch(original, device, 100, 60))
    for name in settings:
        target[name].load_state_dict(source[name].state_dict())
    resumed.import_histories(original.export_histories())
    for _ in range(3):
        batch = draw_batch(original, device, 100, 90)
        assert_equal(*(split_evictions(batched, batched.record(*batch)) for batched in (original, resumed)))
    assert_equal(original.arrays[:4], resumed.arrays[:4])


def test_only_torchrecs_own_module_and_policies_are_batched():
    class Policy(mc_modules.LFU_EvictionPolicy):
        pass

    class Module(MCH):
        pass

    assert slots.supports_batching(MCH(4, CPU, mc_modules.LFU_EvictionPolicy(), 1))
    assert not slots.supports_batching(MCH(4, CPU, Policy(), 1))
    assert not slots.supports_batching(MCH(4, CPU, mc_modules.LRU_EvictionPolicy(-1.0), 1))
    assert not slots.supports_batching(Module(4, CPU, mc_modules.LFU_EvictionPolicy(), 1))
    with pytest.raises(ValueError, match="Policy"):
        SlotTable(4, CPU, Policy(), 1)


def test_triton_kernels_compile_once_for_all_sizes():
    run_without_interpreter("tests.kernels.zch.compile_kernels")
