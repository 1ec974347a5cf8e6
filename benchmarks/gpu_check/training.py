"""Sharded training against plain torch: outputs at every step, and the weights before and after."""

from dataclasses import replace
from functools import partial
from itertools import product

import torch
import torch.distributed as dist

from shardwright.sharders import load_checkpoint, save_checkpoint
from support.differential import checks as judge
from support.differential import sharded
from support.differential.cases import Case, Collection, Optimizer, Table, generate_batches, get_sample_boundaries
from support.differential.layouts import Trial
from support.differential.models import build_features

from . import hash_zch
from .checks import Check, OnCpu, Outcome
from .jobs import CACHED, FREEING, HBM, KERNELS, PLAIN, PREFETCH, SPARSE_DIST, UNPREPARED, UVM, Batch, Job, Setup

LAG_CYCLES = 10**8  # About 50 ms, which is more than the host needs for a step.
# A batch reads about as many distinct rows as a cache has lines. So there are hits, evictions and rows with no line.
ROWS, SAMPLES, STEPS = 600, 96, 6
LAYOUTS = {1: ("table_wise", "row_exchange"), 2: ("table_wise", "row_wise", "row_exchange", "mixed")}
ADAGRAD = Optimizer("adagrad", 0.05)

BAGS = Collection(
    (
        Table("a", ROWS, 32, ("a", "a2")),
        Table("b", ROWS + 1, 8, ("b",), pooling="mean", table_optimizer=ADAGRAD),
        Table("c", 3, 32, ("c",), init="kaiming"),
        Table("d", ROWS, 64, ("d",), dtype="fp16"),
        Table("e", ROWS, 32, ("e", "a2"), frozen=True),
    )
)
WEIGHTED = Collection(tuple(Table(name, ROWS, 16, (name,)) for name in "fg"), weighted=True, variable_batch=True)
SEQUENCES = Collection(tuple(Table(name, ROWS, 16, (name,)) for name in "hij"), "sequences")
# A ZCH table has four slots for each id, and a cache for a share of the slots.
ZCH_BAGS = Collection(tuple(Table(name, ROWS // 4, 16, (name,), init="ramp") for name in "klm"), "zch_bags")
ZCH_SEQUENCES = Collection(tuple(Table(name, ROWS // 4, 8, (name,), init="ramp") for name in "nop"), "zch_sequences")
MODELS = {
    "plain": (BAGS, WEIGHTED, SEQUENCES),
    "zch": (ZCH_BAGS, ZCH_SEQUENCES),
    "adam": (WEIGHTED, SEQUENCES, ZCH_BAGS),  # FBGEMM has Adam only for CUDA.
}


def build_case(model: str, layout: str, device: torch.device) -> Case:
    collections, optimizer = MODELS[model], Optimizer("adam" if model == "adam" else "rowwise_adagrad", 0.05)
    if layout == "column_wise":  # Under row-wise Adagrad each block of columns would keep its own state.
        optimizer = ADAGRAD
    if layout == "data_parallel":  # The dense optimizer, plain SGD, trains replicas.
        tables = tuple(replace(table, table_optimizer=None, dtype="fp32") for table in BAGS.tables)
        collections, optimizer = (replace(BAGS, tables=tables), WEIGHTED), Optimizer("sgd", 0.05)
        if device.type == "cuda":
            collections += (SEQUENCES,)
    return Case(1, collections, optimizer, ("train",) * STEPS, split="uneven", sample_count=SAMPLES, shuffled_keys=True)


def build_local_batches(case: Case) -> list[Batch]:
    rank, world, batches = dist.get_rank(), dist.get_world_size(), []
    for number, (whole,) in enumerate(generate_batches(case)):
        first, last = get_sample_boundaries(case, world, number)[rank : rank + 2]
        gradients = {}
        for collection in case.collections:
            for key, (_, name) in collection.outputs.items():
                feature, rows = whole.features[name], (first, last)
                if not collection.pooled:
                    rows = (sum(feature.get_lengths(feature.bag_indices[:end])) for end in rows)
                # TorchRec averages the ranks' gradients, and the reference adds them.
                gradients[key] = torch.from_numpy(whole.gradients[key][slice(*rows)]) * world
        features = [build_features(case, collection, whole, slice(first, last)) for collection in case.collections]
        batches.append(Batch(features, gradients))
    return batches


def start_job(case: Case, setup: Setup, device: torch.device, seed: int) -> Job:
    torch.manual_seed(seed)
    job = Job(case, setup, device, lag=0 if setup.loop == PLAIN else LAG_CYCLES)
    job.shard()
    return job


def check_training(model: str, setup: Setup, device: torch.device, resumed: Setup | None = None) -> Outcome:
    """With `resumed`, it saves halfway, and a new model under that setup loads the checkpoint and goes on."""
    case = build_case(model, setup.layout, device)
    job, batches = start_job(case, setup, device, seed=0), build_local_batches(case)
    placed = {
        name: sharded.describe_sharding(each) for tables in job.plan.plan.values() for name, each in tables.items()
    }
    fresh, split = sharded.copy_state(job.model), STEPS // 2 if resumed else STEPS
    outputs = list(job.train(batches[:split]))
    if resumed:
        directory = f"{model}, {setup}, {resumed}, {dist.get_world_size()}"
        save_checkpoint(directory, job.model, job.model.fused_optimizer)
        job = start_job(case, resumed, device, seed=1)
        load_checkpoint(directory, job.model, job.model.fused_optimizer)
        outputs += job.train(batches[split:])
    record = sharded.RankRecord(placed, set(placed), b"", fresh, fresh, sharded.copy_state(job.model))
    record.outputs = [list(map(sharded.copy_output, case.collections, step)) for step in outputs]
    record.sample_weight_gradients = [{}] * STEPS
    return Outcome(errors=list_differences(Trial(case, str(dist.get_world_size()), setup.layout), record))


def list_differences(trial: Trial, record: sharded.RankRecord) -> list[str]:
    """From plain torch. Every rank must call it."""
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, record)
    return [f"{cause}: {detail}" for cause, detail in dict(judge.find_problems(trial, ranks)).items()]


def check_pretrained_weights(kernel: str, device: torch.device) -> Outcome:
    """Pretrained tables on the host reach their shards."""
    case = build_case("plain", "mixed", device)
    job = Job(case, Setup("mixed", kernel), device)
    torch.manual_seed(0)
    weights = dict(job.module.sparse.to_empty(device="cpu").named_parameters(prefix="sparse"))
    given = {key: weight.data.uniform_().clone() for key, weight in weights.items()}
    job.shard()
    state, outcome = sharded.copy_state(job.model), Outcome()
    for key, whole in given.items():
        for (row, _), piece in state[key]:
            if not torch.equal(torch.from_numpy(piece), whole[row : row + len(piece)]):
                outcome.errors.append(f"{key} changed in the shard at row {row}")
    return outcome


def _get_cpu_mode(setup: Setup) -> OnCpu:
    """Prefetching and deduplication need CUDA. To stay quick, a CPU takes only some of the other setups."""
    if setup.loop in (PREFETCH, UNPREPARED) or setup.kernel == UVM or setup.deduplicates:
        return OnCpu.SKIPS
    if setup.kernel == CACHED:
        return OnCpu.REHEARSES if (setup.layout, setup.loop) == ("row_exchange", SPARSE_DIST) else OnCpu.SKIPS
    return OnCpu.COUNTS if setup.loop != PLAIN or setup.layout == "table_wise" else OnCpu.SKIPS


def _list_setups(model: str, ranks: int) -> list[Setup]:
    if model == "adam":
        return [Setup(layout, *rest) for layout in LAYOUTS[ranks] for rest in ((HBM, PLAIN), (CACHED, PREFETCH))]
    combined = product(KERNELS, (PLAIN, SPARSE_DIST, PREFETCH), LAYOUTS[ranks])
    setups = [Setup(layout, kernel, loop) for kernel, loop, layout in combined]
    setups += [Setup(LAYOUTS[ranks][-1], HBM, FREEING), Setup("mixed", CACHED, UNPREPARED)]
    if model == "plain" and ranks > 1:
        setups += [Setup("column_wise", HBM, SPARSE_DIST), Setup("column_wise", CACHED, PREFETCH)]
        setups += [Setup("data_parallel", "dense", SPARSE_DIST), Setup("mixed", HBM, SPARSE_DIST, deduplicates=True)]
    return setups


# What is saved, and what loads it.
RESUMES = (
    (Setup("table_wise"), Setup("row_exchange"), OnCpu.COUNTS),
    (Setup("row_exchange", CACHED, PREFETCH), Setup("table_wise", CACHED, PREFETCH), OnCpu.SKIPS),
    (Setup("table_wise", CACHED), Setup("row_exchange", CACHED), OnCpu.SKIPS),
    (Setup("mixed", UVM), Setup("row_wise"), OnCpu.SKIPS),
)


def list_checks(_device: torch.device) -> list[Check]:
    found = []
    for ranks, model in product(LAYOUTS, MODELS):
        prefix = f"{'1 rank' if ranks == 1 else f'{ranks} ranks'}, {model}"
        for setup in _list_setups(model, ranks):
            run, on_cpu = partial(check_training, model, setup), _get_cpu_mode(setup)
            found.append(Check(f"{prefix}, {setup}", run, OnCpu.SKIPS if model == "adam" else on_cpu, ranks))
        for kernel in KERNELS if model == "plain" else ():
            on_cpu = OnCpu.COUNTS if kernel == HBM else OnCpu.SKIPS
            found.append(
                Check(f"{prefix}, pretrained, {kernel}", partial(check_pretrained_weights, kernel), on_cpu, ranks)
            )
        for saved, loaded, on_cpu in RESUMES:
            run = partial(check_training, model, saved, resumed=loaded)
            name = f"{prefix}, saved as {saved}, and loaded as {loaded}"
            found.append(Check(name, run, OnCpu.SKIPS if model == "adam" else on_cpu, ranks))
    return found + hash_zch.list_checks()
