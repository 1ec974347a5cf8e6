"""Times remapping and eviction on a GPU, beside one of TorchRec's modules per table, and checks that results are equal.

Tables and ids are those of zch.py. No embeddings are looked up, so FBGEMM's CPU build is enough.
"""

import itertools
from functools import partial

import torch
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from benchmarks.zch import (
    HEADER,
    POLICIES,
    POOLING,
    Case,
    build_module,
    compute_warm_state,
    create_generator,
    draw_zipf_ids,
    fill_module,
)
from shardwright.kernels.zch.batched import TableBatchedZch
from shardwright.kernels.zch.slots import get_columns
from shardwright.planner.inputs.zch import MAX_PASS_ENTRIES, MAX_PASS_SLOTS
from support.harness import Timing, create_parser, print_versions, time_interleaved

WARM_UP_ROUNDS, TIMED_ROUNDS = 3, 21


class TorchRecTables:
    def __init__(self, case, warm_state, device):
        self.modules = [build_module(MCHManagedCollisionModule, case, device) for _ in range(case.tables)]
        for module in self.modules:
            fill_module(module, warm_state)
        self.offsets = torch.tensor([0, case.batch * POOLING], device=device)

    def run_step(self, ids):
        """`ids` has a row for each table. Return the slots and the evicted slots, each in one or more parts."""
        slots, evicted_slots, lengths = [], [], self.offsets[1:]
        for module, table_ids in zip(self.modules, ids):
            slots.append(module({"t": JaggedTensor(table_ids, lengths=lengths, offsets=self.offsets)})["t"].values())
            evicted_slots.append(module.evict())
        return slots, [part for part in evicted_slots if part is not None]


class BatchedTables(TorchRecTables):
    def __init__(self, case, warm_state, device):
        super().__init__(case, warm_state, device)
        modules = {f"t{index}": module for index, module in enumerate(self.modules)}
        limits = {"max_pass_slots": MAX_PASS_SLOTS[device.type], "max_pass_entries": MAX_PASS_ENTRIES}
        self.batched = TableBatchedZch(modules, list(modules), dict.fromkeys(modules, 0), device, **limits)
        self.feature_indices = torch.arange(case.tables, device=device).int().repeat_interleave(case.batch * POOLING)

    def run_step(self, ids):
        evictions = self.batched.record(ids := ids.view(-1), self.feature_indices) or ()
        return [self.batched.lookup(ids, self.feature_indices)], [eviction.admissions.rows for eviction in evictions]


IMPLEMENTATIONS = TorchRecTables, BatchedTables


def draw_interval(case, generator):
    ids = draw_zipf_ids(generator, case.interval * case.tables * case.batch * POOLING, case.slots)
    return ids.view(case.interval, case.tables, -1).unbind()


def time_steps(case, warm_state, device):
    """Return each implementation's timing. They run interleaved, on the same ids."""
    tables = [implementation(case, warm_state, device) for implementation in IMPLEMENTATIONS]
    generator, outputs = create_generator(1, device), {}

    def run_interval(table, batches):
        outputs[table] = [table.run_step(ids) for ids in batches]

    def collect_results(table):
        steps = [torch.cat([*slots, *evicted_slots]) for slots, evicted_slots in outputs.pop(table)]
        return steps, [get_columns(module) for module in table.modules]

    def generate_checked_rounds():
        for _ in range(WARM_UP_ROUNDS + TIMED_ROUNDS):
            yield draw_interval(case, generator)
            torch.testing.assert_close(*map(collect_results, tables), rtol=0, atol=0)

    timings = time_interleaved(
        {table: partial(run_interval, table) for table in tables}, generate_checked_rounds(), WARM_UP_ROUNDS
    )
    return [Timing(ms / case.interval for ms in timing.samples) for timing in timings.values()]


def measure_peak_mib(implementation, case, warm_state, device):
    """The tables, their history and their temporary memory."""
    generator = create_generator(1, device)
    batches = [ids for _ in range(3) for ids in draw_interval(case, generator)]
    start_bytes = torch.cuda.memory_allocated()
    tables = implementation(case, warm_state, device)
    torch.cuda.reset_peak_memory_stats()
    for ids in batches:
        tables.run_step(ids)
    return (torch.cuda.max_memory_allocated() - start_bytes) / 2**20


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--policies", nargs="+", default=list(POLICIES), choices=list(POLICIES))
    parser.add_argument("--intervals", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--slots", nargs="+", type=int, default=[100_000, 1_000_000, 10_000_000])
    parser.add_argument("--batches", nargs="+", type=int, default=[64, 4096, 16_384])
    parser.add_argument("--tables", type=int, default=1)
    args, device = parser.parse_args(), torch.device("cuda", 0)
    print_versions(gpu=True)
    print(f"{HEADER}{'ms a step (spread): TorchRec, ours':>37}{'peak MiB':>26}")
    for interval, slots, batch, policy in itertools.product(args.intervals, args.slots, args.batches, args.policies):
        case = Case(policy, interval, slots=slots, batch=batch, tables=args.tables)
        warm_state = compute_warm_state(case, device)
        baseline, actual = time_steps(case, warm_state, device)
        peaks = "".join(f"{measure_peak_mib(tables, case, warm_state, device):>9.1f}" for tables in IMPLEMENTATIONS)
        print(f"{case}{baseline!s:>21}{actual!s:>16}{actual.speedup_over(baseline):>7.2f}x{peaks}", flush=True)


if __name__ == "__main__":
    main()
