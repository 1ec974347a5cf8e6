"""The joint choice against the best fixed-percentage reservation that really fits. All times are modelled.

MLPerf's DLRM-DCNv2 tables on four A100s with 40 GB, under a deep stack of its cross layers, with its own ids per sample
and with longer histories. Both sides use Shardwright's table planner and cost model, so only the tower's treatment
differs. The fixed percentage is the smallest whole one that holds the plain tower and the same headroom, which a user
would have to find by running out of memory.
"""

import math
import sys
from contextlib import suppress
from pathlib import Path

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from tabulate import tabulate
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError

from shardwright.planner import Planner
from shardwright.planner.dense import DenseConfig, DenseTower
from shardwright.planner.inputs.hardware import PRESETS
from shardwright.sharders import default_sharders
from support.dense_towers import Cross, Tower, create_inputs
from support.harness import print_versions

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from dlrm_zch import NAMES, POOLING, ROWS, Dlrm

HARDWARE = PRESETS["a100-40"]
BATCH = 16_384
DIM = 128


def plan_report(model, history, **arguments):
    constraints = {name: ParameterConstraints(pooling_factors=[ids * history]) for name, ids in zip(NAMES, POOLING)}
    topology = Topology(4, "cuda", HARDWARE.hbm_bytes, ddr_cap=256 * 2**30, created_by_factory=True)
    planner = Planner(topology, BATCH, constraints=constraints, hardware=HARDWARE, quiet=True, **arguments)
    planner.plan(model, default_sharders({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}))
    return planner.report.as_dict()


def compare(depth, history):
    model = Dlrm(max(ROWS), DIM)
    width = len(ROWS) * DIM
    with torch.device("meta"):
        model.top = Tower(Cross, width, depth)
    tower = DenseTower(model.top, create_inputs(BATCH, width, device="meta"), choose=True, autocast="bfloat16")
    joint = plan_report(model, history, dense=tower)["dense"]
    without_remat = next(alternative for alternative in joint["alternatives"] if alternative["remat"] == "for_loop")
    min_percent = math.ceil(100 * (without_remat["hbm_bytes"] / HARDWARE.hbm_bytes + DenseConfig().headroom))
    fixed = {}
    # A little more than the least is tried too, so that no luck of the search counts against the percentage.
    for percent in range(min_percent, min(min_percent + 3, 100)):
        with suppress(PlannerError):
            tables = plan_report(model, history, storage_reservation=FixedPercentageStorageReservation(percent / 100))
            fixed[percent] = without_remat["tower_ms"] + tables["summary"]["step_ms"]
    percent = min(fixed, key=fixed.get, default=None)
    gain = fixed[percent] / joint["step_ms"] if fixed else None
    return depth, history * sum(POOLING), percent, fixed.get(percent), joint["remat"], joint["step_ms"], gain


if __name__ == "__main__":
    print_versions()
    rows = [compare(depth, history) for depth, history in ((48, 1), (120, 1), (128, 1), (48, 8), (88, 8))]
    headings = ["layers", "ids per sample", "best %", "its step, ms", "joint choice", "its step, ms", "gain"]
    print(tabulate(rows, headings, floatfmt=".2f", missingval="none"))
