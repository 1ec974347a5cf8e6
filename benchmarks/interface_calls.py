"""The inputs of `interfaces.py`, and the Python calls that it times, all in the inputs' folder.

A timed call is a generator. It gets ready, yields, and then does the work that counts.
"""

import csv
import json
import shutil
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import yaml

from benchmarks import step_model, steps, traffic_speed, zch
from benchmarks.planning_cases import Case
from shardwright.planner import Planner
from shardwright.sharders import load_checkpoint, save_checkpoint
from shardwright.sharders.export import export_for_serving
from support.harness import max_over_ranks, peak_resident_mib, resident_mib, restart_peak, wall_ms
from support.ranks import run_benchmark

LOGGED_TABLES, POOLING = 30, 4


def _case(scale):
    return Case(500 * scale, 48 * scale, hbm_share=0.9, batch_size=1024, seed=8)


def _job(scale, tables=None, **options):
    warnings.simplefilter("ignore")
    model, sharders, arguments = _case(scale).build(tables)
    return Planner(**arguments, **options, quiet=True), model, sharders


def _loaded(scale):
    planner, model, sharders = _job(scale)
    return planner, model, sharders, planner.load(model, sharders, "plan.json")


def _samples(scale):
    return 40_960 * scale


def _zch_case(scale, ranks):
    return zch.Case("LFU", 1, ranks, slots=200_000 * scale, batch=1536 * scale, tables=2)


def write_lists(scale):
    """Returns the command line's settings for the same cluster."""
    planner, model, sharders = _job(scale)
    planner.export_tables(model, sharders, "tables.json")
    document = json.loads(Path("tables.json").read_text())
    Path("tables.yaml").write_text(yaml.dump(document, Dumper=yaml.CSafeDumper))
    with open("tables.csv", "w", newline="") as file:
        rows = [(t["name"], t["rows"], t["dim"], *t["pooling"], "row_wise_adagrad") for t in document["tables"]]
        csv.writer(file).writerows([("name", "rows", "dim", "pooling", "optimizer"), *rows])
    topology = _case(scale).build(1)[2]["topology"]
    memory = f"cluster.hbm_gib={topology.devices[0].storage.hbm / 2**30} cluster.host_gib=256"
    return {"cluster": f"cluster=a100-80 {memory} batch_size=1024", "ranks": topology.world_size}


def write_plans(scale):
    """The older plan lacks a twentieth of the tables."""
    for path, tables in (("plan.json", None), ("older.json", _case(scale).tables * 19 // 20)):
        planner, model, sharders = _job(scale, tables)
        planner.save(model, sharders, planner.plan(model, sharders), path)


def write_page(scale):
    Path("page.html").write_text(_loaded(scale)[0].report.html(), encoding="utf-8")


def write_logs(scale):
    tables = [{"name": f"f{index}", "rows": traffic_speed.ROWS, "dim": 16} for index in range(LOGGED_TABLES)]
    Path("logged.json").write_text(json.dumps(tables))
    for name in ("log.parquet", "log.csv"):
        traffic_speed.write_log(Path(name), LOGGED_TABLES, POOLING, False, _samples(scale))


def write_checkpoint(scale):
    run_benchmark(_save_checkpoint, scale, world=2)


def _zch_model(scale):
    case = _zch_case(scale, dist.get_world_size())
    model, rng = (
        zch.build_sharded_model(case, "Shardwright", zch.compute_warm_state(case)),
        zch.create_generator(dist.get_rank()),
    )
    zch.train_step(model, zch.draw_batches(case, rng)[0])  # The first step loads the compiled code.
    return model, [zch.draw_batches(case, rng)[0] for _ in range(10)]


def _save_checkpoint(scale):
    save_checkpoint("checkpoint", _zch_model(scale)[0])


def _plain_workload(scale):
    return step_model.StepWorkload(1024, step_model.draw_tables(8, 30 * scale, 1e5, (16, 64)))


def plan(scale, **options):
    planner, model, sharders = _job(scale, **options)
    yield
    planner.plan(model, sharders)
    planner.report.summary()


def replan(scale):
    return plan(scale, previous="older.json")


def find_limits(scale):
    planner, model, sharders = _job(scale)
    yield
    planner.find_limits(model, sharders)


def report(scale):
    planner, *planned = _loaded(scale)
    yield
    str(planner.evaluate(*planned))


def html(scale):
    planner, *_ = _loaded(scale)
    yield
    planner.report.html()


def export_tables(scale):
    planner, model, sharders = _job(scale)
    yield
    planner.export_tables(model, sharders, "exported.json")


def save(scale):
    planner, *planned = _loaded(scale)
    yield
    planner.save(*planned, "saved.json")


def load(scale):
    planner, model, sharders = _job(scale)
    yield
    planner.load(model, sharders, "plan.json")


def profile(scale):
    yield
    traffic_speed.profile_batches(LOGGED_TABLES, POOLING, _samples(scale))


def start_training(scale):
    workload = _plain_workload(scale)
    (batch,) = workload.draw_batches(1, dist.get_rank())
    yield
    steps.shard_model(steps.UNPROFILED, workload, steps.create_model(workload))(batch).values().sum().backward()


def plain_steps(scale):
    workload = _plain_workload(scale)
    model, batches = (
        steps.shard_model(steps.SHARDWRIGHT, workload, steps.create_model(workload)),
        workload.draw_batches(10, dist.get_rank()),
    )
    gradients = [torch.randn_like(output) for output in steps.get_outputs(model, batches[0])]
    steps.train_steps(model, gradients, batches[:1])
    yield
    steps.train_steps(model, gradients, batches)


def zch_steps(scale):
    model, batches = _zch_model(scale)
    yield
    for batch in batches:
        zch.train_step(model, batch)


def save_model(scale):
    model, _ = _zch_model(scale)
    yield
    save_checkpoint("saved", model)


def load_model(scale):
    warnings.filterwarnings("ignore", "ZCH table .* was full")
    model, batches = _zch_model(scale)
    yield
    load_checkpoint("checkpoint", model)
    zch.train_step(model, batches[0])


def export(scale):
    shutil.rmtree("exported", ignore_errors=True)
    yield
    export_for_serving("checkpoint", "exported", shards=2, allow_dropping=True)  # The tables are full.


def _measure_here(name, scale):
    call = globals()[name](scale)
    next(call)
    restart_peak()
    before = resident_mib()
    seconds = wall_ms(next, call, None) / 1000
    return seconds, max_over_ranks(peak_resident_mib() - before)


def measure(name, scale, ranks):
    """Seconds, and the MiB by which the call raises the peak of its process, on the worst rank."""
    return run_benchmark(_measure_here, name, scale, world=ranks)[0]
