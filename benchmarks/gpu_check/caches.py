"""UVM caches: hit rates against FBGEMM's counters, and what a ZCH eviction leaves in them."""

from functools import partial
from itertools import product

import torch

from shardwright.sharders import LiveStatistics
from support.differential.cases import Case, Collection, Optimizer, Table, create_ramp
from support.differential.sharded import copy_state

from .checks import Check, OnCpu, Outcome, rehearse_if
from .jobs import CACHED, HBM, KERNELS, PLAIN, PREFETCH, SPARSE_DIST, Job, Setup, build_batch, generate_zipf_batches
from .training import LAG_CYCLES

LAYOUTS = "table_wise", "row_exchange"
SIMULATED_POINTS, PREDICTED_POINTS = 2, 5  # The limits on errors in a hit rate, in percentage points.


def hit_rates(setup: Setup, device: torch.device) -> Outcome:
    """The plan comes from one sample of the traffic. The simulator and FBGEMM get another, half of it as warm-up."""
    rows, samples, steps = (2_000_000, 4096, 256) if device.type == "cuda" else (5000, 64, 16)
    table = Table("t", rows, 32, ("t",), pooling_factor=10)
    case = Case(0, (Collection((table,)),), planned_batch_size=samples)
    job, batches = (
        Job(case, setup, device, generate_zipf_batches(case, steps)),
        generate_zipf_batches(case, steps, seed=1),
    )
    replayed = job.planner.evaluate(job.module, job.sharders, job.plan, [batch.features[0] for batch in batches])
    (planned,) = replayed.as_dict()["cached_tables"]
    job.shard()
    statistics = LiveStatistics(job.model)
    for step, _ in enumerate(job.train(batches), 1):
        if step == steps // 2:
            statistics.read()
    counted = statistics.read()
    rates = {"predicted": planned["hit_rate"], "simulated": planned["simulated"]["hit_rate"]}
    return compare_hit_rates(rates, counted["t/cache_hit_rate"]) if device.type == "cuda" else Outcome(rates)


def compare_hit_rates(rates: dict[str, float], measured: float) -> Outcome:
    outcome = Outcome(rates | {"measured": measured})
    for name, limit in (("predicted", PREDICTED_POINTS), ("simulated", SIMULATED_POINTS)):
        outcome.expect(f"{name}, error in points", 100 * (rates[name] - measured), -limit, limit)
    return outcome


def check_eviction_reset(setup: Setup, device: torch.device) -> Outcome:
    """Trained ids fill a table. More frequent ids then evict them, and must get fresh rows and optimizer state."""
    table, rate, count = Table("t", 30, 16, ("t",), init="ramp"), 0.5, 100  # It has 128 slots.
    case = Case(0, (Collection((table,), "zch_bags"),), Optimizer("adagrad", rate))
    job = Job(case, setup, device, lag=LAG_CYCLES)
    job.shard()
    old, new = torch.arange(127), torch.arange(1000, 1000 + count)
    filling = [build_batch(case, {"t": old}, len(old)) for _ in range(2)]
    evicting = [build_batch(case, {"t": new.repeat(4)}, 4 * count, gradient=0.0) for _ in range(2)]
    last = [build_batch(case, {"t": new}, count) for _ in range(2)]
    steps = [outputs[0].values().detach() for outputs in job.train([*filling, *evicting, *last])]
    moved = [values.cpu() - torch.from_numpy(create_ramp(table.embedding_dim)) for values in steps]
    state, outcome = copy_state(job.model), Outcome()
    ((_, residents),) = next(pieces for key, pieces in state.items() if key.endswith("_mch_sorted_raw_ids"))
    if not (moved[1].ne(0).all() and set(new.tolist()) <= set(residents.tolist())):
        outcome.errors.append("the first ids did not train, or the new ids did not replace them")
    if stale := max(int(step.ne(0).any(1).sum()) for step in moved[2:5]):
        outcome.errors.append(f"{stale} lookups of new ids found an evicted id's row")
    if not torch.allclose(moved[5], moved[1][:count], atol=1e-5):
        outcome.errors.append("a new id's first update differs from an old id's: optimizer state was kept")
    return outcome


def list_checks() -> list[Check]:
    found = []
    for layout, kernel, loop in product(LAYOUTS, KERNELS, (PLAIN, SPARSE_DIST, PREFETCH)):
        setup = Setup(layout, kernel, loop, load_factor=1.0)  # Most evicted rows are then in the cache.
        on_cpu = OnCpu.COUNTS if kernel == HBM and loop != PREFETCH else rehearse_if(loop == PLAIN)
        found.append(Check(f"eviction, {setup}", partial(check_eviction_reset, setup), on_cpu))
    for layout, loop, factor in product(LAYOUTS, (PLAIN, PREFETCH), (0.02, 0.1)):
        setup, on_cpu = Setup(layout, CACHED, loop, factor), rehearse_if((loop, factor) == (PLAIN, 0.1))
        found.append(Check(f"hit rate, {setup}, load factor {factor}", partial(hit_rates, setup), on_cpu))
    return found
