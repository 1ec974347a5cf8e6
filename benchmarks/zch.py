"""Times ZCH under Shardwright's sharders and TorchRec's, side by side, on CPU ranks.

    python benchmarks/zch.py             # the goals: 1M slots, 40,960 ids per table and step
    python benchmarks/zch.py sizes       # 100 thousand to 10 million slots, small and large batches
    python benchmarks/zch.py memory      # peak memory, each sharder in a process of its own
    python benchmarks/zch.py criteo      # Criteo's 26 tables on 2 ranks: time and bytes, with and without row exchange

Tables are full, except that Criteo's fill for 40 steps first, and ids follow a Zipf law.
They are hashed over 63 bits, the one shape that TorchRec routes evenly.
"""

import ctypes
import itertools
import time
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from tabulate import tabulate
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import Topology
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from benchmarks.step_model import read_written_bytes
from benchmarks.steps import WORKLOADS
from shardwright.kernels.zch.arrays import HistoryEntries, get_table_bits
from shardwright.kernels.zch.backends import TORCH, get_backend
from shardwright.kernels.zch.slots import COUNTS, LAST_SEEN, get_columns
from shardwright.planner import Planner, profile_traffic
from shardwright.sharders import ZchEmbeddingBagCollectionSharder, default_sharders
from shardwright.sharders.zch.routing import compute_even_boundaries, find_owner_ranks
from support.harness import (
    Timing,
    create_parser,
    max_over_ranks,
    peak_resident_mib,
    print_versions,
    resident_mib,
    restart_peak,
    run_interleaved,
    time_interleaved,
    wall_ms,
)
from support.ranks import run_benchmark

POLICIES = {
    "LFU": mc_modules.LFU_EvictionPolicy,
    "LRU": mc_modules.LRU_EvictionPolicy,
    "DistanceLFU": mc_modules.DistanceLFU_EvictionPolicy,
}
SHARDERS = {"TorchRec": ManagedCollisionEmbeddingBagCollectionSharder, "Shardwright": ZchEmbeddingBagCollectionSharder}
GOALS = {1: (8, 3), 10: (4, 2)}  # By interval: remapping and eviction alone, and the whole step.
CPU, META = torch.device("cpu"), torch.device("meta")
DIM, POOLING, SKEW = 64, 10, 1.05
# TorchRec's eviction crashes on CPU with row-wise Adagrad, and keeps stale state with plain Adagrad.
SGD = {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": 0.01}
CRITEO_PLANS = {"TorchRec": None, "without exchange": ["table_wise", "row_wise"], "default": None}
FILLING_STEPS, ROUND_STEPS = 40, 10
HEADER = f"{'policy':<12}{'interval':>9}{'ranks':>6}{'slots':>12}{'ids':>9}"


@dataclass(frozen=True)
class Case:
    policy: str
    interval: int
    ranks: int = 1
    slots: int = 1_000_000
    batch: int = 4096  # Over all ranks.
    tables: int = 4

    def __str__(self):
        return f"{self.policy:<12}{self.interval:>9}{self.ranks:>6}{self.slots:>12,}{self.batch * POOLING:>9,}"


def create_generator(seed, device=CPU):
    return torch.Generator(device).manual_seed(seed)


def scatter_ids(ids):
    return (ids * 0x2545F4914F6CDD1D).bitwise_and_(2**63 - 1)


def draw_zipf_ids(rng, count, slots):
    """Ids from a universe 100 times the table, by inverting the Zipf law's continuous form."""
    tail = (100 * slots) ** (1 - SKEW)
    uniform = torch.rand(count, generator=rng, dtype=torch.float64, device=rng.device)
    popularity = uniform.mul_(tail - 1).add_(1).pow_(1 / (1 - SKEW)).long()
    return scatter_ids(popularity)


def compute_warm_state(case, device=CPU, backend=TORCH):
    """More ids than fill the table, best first, with their counts and last steps; and the steps that took."""
    stream = draw_zipf_ids(create_generator(0, device), 7 * case.slots, case.slots)
    steps = torch.arange(len(stream), dtype=torch.int32, device=device) // (case.batch * POOLING) + 1
    ids, counts, last, _ = backend.ops.count_unique(HistoryEntries(stream, steps << get_table_bits(1), None), 1)
    last = last.long()
    score = {"LFU": counts, "LRU": last, "DistanceLFU": counts / (last.max() + 1 - last)}[case.policy]
    best = score.argsort(descending=True, stable=True)
    return {"ids": ids[best], COUNTS: counts[best], LAST_SEEN: last[best]}, int(last.max())


def fill_module(module, warm_state, is_local=None):
    entries, step = warm_state
    indices = (
        torch.arange(len(entries["ids"]), device=module.device) if is_local is None else is_local.nonzero().squeeze(1)
    )
    indices = indices[: module.output_size() - 1]
    assert len(indices) == module.output_size() - 1, "the table must be full"
    indices = indices[entries["ids"][indices].argsort()]
    shuffled = torch.randperm(len(indices), generator=create_generator(0, module.device), device=module.device)
    for name, column in get_columns(module).items():
        column[:-1] = column[:-1][shuffled] if name == "slots" else entries[name][indices]
    module._current_iter_tensor.data.fill_(step)


def build_module(kind, case, device):
    return kind(case.slots, device, POLICIES[case.policy](), case.interval)


def build_row_wise_plan(model, names, sharder):
    world = dist.get_world_size()
    plan = construct_module_sharding_plan(model, dict.fromkeys(names, row_wise()), sharder, world, world, "cpu")
    for table in plan.values():
        table.compute_kernel = "fused"
    return plan


def build_sharded_model(case, name, warm_state):
    names = [f"t{index}" for index in range(case.tables)]
    configs = [EmbeddingBagConfig(case.slots, DIM, table, feature_names=[table]) for table in names]
    modules = {table: build_module(mc_modules.MCHManagedCollisionModule, case, META) for table in names}
    model = ManagedCollisionEmbeddingBagCollection(
        EmbeddingBagCollection(configs, device=META), mc_modules.ManagedCollisionCollection(modules, configs)
    )
    sharder = SHARDERS[name](fused_params=SGD)
    plan = build_row_wise_plan(model, names, sharder)
    sharded = sharder.shard(model, plan, ShardingEnv.from_process_group(dist.group.WORLD), CPU)
    ids = warm_state[0]["ids"]
    owner = (
        ids // ((2**63 - 1) // case.ranks)
        if name == "TorchRec"
        else find_owner_ranks(ids, compute_even_boundaries([1] * case.ranks, CPU))
    )
    for module in sharded._managed_collision_collection._managed_collision_modules.values():
        fill_module(module, warm_state, owner == dist.get_rank())
    return sharded


def draw_batches(case, rng):
    samples = case.batch // case.ranks
    return [
        KeyedJaggedTensor(
            keys=[f"t{index}" for index in range(case.tables)],
            values=draw_zipf_ids(rng, case.tables * samples * POOLING, case.slots),
            lengths=torch.full((case.tables * samples,), POOLING, dtype=torch.int32),
        )
        for _ in range(case.interval)
    ]


def train_step(model, batch):
    model(batch)[0].wait().values().sum().backward()


class Stopwatch:
    """Adds up the time in the methods through which a sharded module remaps ids and renews evicted rows."""

    def __init__(self, model, name):
        self.seconds = 0.0
        tables = model._managed_collision_collection
        torchrec_methods = [(tables, "compute"), (tables, "evict"), (model, "_evict")]
        for owner, method in (
            torchrec_methods if name == "TorchRec" else [(tables, "remap"), (tables.remapper, "reset_rows")]
        ):
            setattr(owner, method, self._wrap_with_timer(getattr(owner, method)))

    def _wrap_with_timer(self, function):
        def call_timed(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            return result

        return call_timed


def time_case(case):
    """The time of a step, as {sharder: (ZCH alone, whole step)}. The sharders take timers on the same ids."""
    warm_state, rng = compute_warm_state(case, backend=get_backend(CPU)), create_generator(1 + dist.get_rank())
    models = {name: build_sharded_model(case, name, warm_state) for name in SHARDERS}

    def train(model, cycle):
        for batch in cycle:
            train_step(model, batch)

    def time_cycle(model, stopwatch, cycle):
        stopwatch.seconds = 0.0
        whole = wall_ms(train, model, cycle)
        return max_over_ranks(stopwatch.seconds * 1000) / case.interval, whole / case.interval

    timers = {name: partial(time_cycle, model, Stopwatch(model, name)) for name, model in models.items()}
    # TorchRec takes seconds for each eviction in the largest tables.
    rounds = 2 if case.slots > 5_000_000 else 9 if case.interval == 1 else 5
    times = run_interleaved(timers, (draw_batches(case, rng) for _ in range(1 + rounds)))
    return {name: [Timing(item) for item in zip(*pairs)] for name, pairs in times.items()}


def measure_peak_memory(case, name):
    """The MiB by which training raises the process's resident memory, and what it held before. Linux only."""
    rng = create_generator(1)
    # Loads the code that this size runs on, which counts for the whole process but not as a rise.
    small = Case(case.policy, 1, slots=1000, batch=64, tables=1)
    train_step(build_sharded_model(small, name, compute_warm_state(small)), draw_batches(small, rng)[0])
    model, steps = (
        build_sharded_model(case, name, compute_warm_state(case)),
        [*draw_batches(case, rng), *draw_batches(case, rng)],
    )
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    restart_peak()
    before = resident_mib()
    for batch in steps:
        train_step(model, batch)
    return peak_resident_mib() - before, before


def draw_criteo_batches(workload, count, seed):
    raw_batches = workload.draw_batches(count, seed)
    return [
        KeyedJaggedTensor(item.keys(), scatter_ids(item.values() + 1), lengths=item.lengths()) for item in raw_batches
    ]


def build_criteo_tables(workload, policy, interval):
    """A slot for each of a table's ids, and at min_slots two on each rank, where one serves misses."""
    min_slots = 2 * dist.get_world_size()
    configs = [
        EmbeddingBagConfig(max(rows, min_slots), width, f"t{index}", feature_names=[f"t{index}"])
        for index, (rows, width, *_) in enumerate(workload.tables)
    ]
    modules = {
        table.name: mc_modules.MCHManagedCollisionModule(table.num_embeddings, META, POLICIES[policy](), interval)
        for table in configs
    }
    tables = EmbeddingBagCollection(configs, device=META), mc_modules.ManagedCollisionCollection(modules, configs)
    return torch.nn.Sequential(ManagedCollisionEmbeddingBagCollection(*tables))


def build_criteo_model(name, workload, policy, interval):
    model = build_criteo_tables(workload, policy, interval)
    if name == "TorchRec":  # Its planner plans no ZCH on CPU, and its sharder takes only row-wise tables.
        sharder = SHARDERS[name](fused_params=SGD)
        plan = ShardingPlan(
            {"0": build_row_wise_plan(model[0], [f"t{index}" for index in range(len(workload.tables))], sharder)}
        )
        return DistributedModelParallel(model, None, CPU, plan, [sharder])
    profiled, sharders = profile_traffic(model, draw_criteo_batches(workload, 16, seed=10**6)), default_sharders(SGD)
    constraints = {table: replace(item, sharding_types=CRITEO_PLANS[name]) for table, item in profiled.items()}
    planner = Planner(Topology(dist.get_world_size(), "cpu"), workload.batch_size, constraints=constraints, quiet=True)
    return DistributedModelParallel(model, None, CPU, planner.collective_plan(model, sharders), sharders)


def time_criteo(workload, models, rounds):
    """By plan: the milliseconds of a step, and the busiest rank's bytes. No batch comes twice."""
    gradient = torch.randn(workload.batch_size, sum(width for _, width, *_ in workload.tables))

    def train(model, cycle):
        before = read_written_bytes()
        for batch in cycle:
            model(batch)[0].wait().values().backward(gradient)
        sent[model] = (read_written_bytes() - before) / len(cycle)

    warm_up, sent = FILLING_STEPS // ROUND_STEPS, {}
    cycles = (
        draw_criteo_batches(workload, ROUND_STEPS, 1000 * dist.get_rank() + turn) for turn in range(warm_up + rounds)
    )
    times = time_interleaved({name: partial(train, model) for name, model in models.items()}, cycles, warm_up)
    return {
        name: (Timing(ms / ROUND_STEPS for ms in times[name].samples), max_over_ranks(sent[model]))
        for name, model in models.items()
    }


def time_criteo_case(workload, policy, interval, rounds):
    models = {name: build_criteo_model(name, workload, policy, interval) for name in CRITEO_PLANS}
    return time_criteo(workload, models, rounds)


def report_criteo(policies, intervals, rounds):
    rows = []
    for name, policy, interval in itertools.product(("criteo-128", "criteo-16"), policies, intervals):
        results = run_benchmark(time_criteo_case, WORKLOADS[name], policy, interval, rounds, world=2)[0]
        actual, default_bytes = results["default"]
        for plan, (timing, sent) in results.items():
            gains = f"{actual.speedup_over(timing):.2f}x", f"{sent / default_bytes:.2f}x"
            rows.append((name, policy, interval, plan, timing, f"{sent / 1e6:.2f}", *gains))
    columns = "ms a step (spread)", "MB a step", "default is faster", "sends fewer bytes"
    print(tabulate(rows, ("workload", "policy", "interval", "plan", *columns), disable_numparse=True, stralign="right"))


def report_times(cases, with_goals):
    print(f"{HEADER}{'ZCH alone, ms (spread): TorchRec, ours':>48}{'whole step, ms (spread): TorchRec, ours':>48}")
    for case in cases:
        times = run_benchmark(time_case, case, world=case.ranks)[0]
        line = str(case)
        for baseline, actual, goal in zip(*times.values(), GOALS[case.interval] if with_goals else (1, 1)):
            speedup = actual.speedup_over(baseline)
            verdict = ">=" if speedup >= goal else "< "
            line += f"{baseline!s:>18}{actual!s:>16}{speedup:>7.1f}x {verdict} {goal}x"
        print(line, flush=True)


def report_memory(cases):
    print(f"{HEADER}{'rise in training: TorchRec, ours (MiB)':>44}{'whole process (MiB)':>24}")
    for case in cases:
        (baseline, baseline_start), (actual, actual_start) = (
            run_benchmark(measure_peak_memory, case, name, world=1)[0] for name in SHARDERS
        )
        print(
            f"{case}{baseline:>34.1f}{actual:>10.1f}{baseline_start + baseline:>14.0f}{actual_start + actual:>10.0f}",
            flush=True,
        )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("suite", nargs="?", default="goals", choices=["goals", "sizes", "memory", "criteo"])
    parser.add_argument("--policies", nargs="+", default=list(POLICIES), choices=list(POLICIES))
    parser.add_argument("--intervals", nargs="+", type=int, default=list(GOALS), choices=list(GOALS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--slots", nargs="+", type=int, default=[100_000, 10_000_000], help="for sizes and memory")
    parser.add_argument("--batches", nargs="+", type=int, default=[64, 16_384], help="for sizes and memory")
    parser.add_argument("--rounds", type=int, default=5, help="for criteo")
    args = parser.parse_args()
    print_versions()
    if args.suite == "criteo":
        report_criteo(args.policies, args.intervals, args.rounds)
        return
    axes = [args.policies, args.intervals, args.ranks if args.suite in ("goals", "sizes") else [1]]
    if args.suite in ("sizes", "memory"):
        axes += [args.slots, args.batches, [1]]
    cases = [Case(*values) for values in itertools.product(*axes)]
    if args.suite == "memory":
        report_memory(cases)
    else:
        report_times(cases, args.suite == "goals")


if __name__ == "__main__":
    main()
