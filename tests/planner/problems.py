"""Problems for tests of the core, which need no torch."""

from dataclasses import replace

import numpy as np

from shardwright.planner.inputs.cluster import Cluster
from shardwright.planner.inputs.hardware import PRESETS, CallCosts
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.sharder_support import TORCHREC_CAPABILITIES, SharderSupport
from shardwright.planner.inputs.tables import Feature, Table

MIB = 2**20
GIB = 2**30
# The search's own objective: the host takes no time, and a row's transfer does not depend on other tables' sizes.
DEVICE_BOUND_A100 = replace(PRESETS["a100-80"], call_costs=CallCosts(), host_translation_ns=0)
TORCHREC_SUPPORT = SharderSupport(capabilities=TORCHREC_CAPABILITIES)


def create_cluster(world, hbm, local=None, host=64 * GIB):
    return Cluster.create_uniform(DEVICE_BOUND_A100, world, local or world, int(hbm), int(host))


def use_torchrec_sharders(problem):
    return replace(problem, tables=tuple(replace(table, support=TORCHREC_SUPPORT) for table in problem.tables))


def exclude_row_exchange(problem):
    tables = (
        replace(table, support=table.support.exclude_types({"row_exchange": "the test"})) for table in problem.tables
    )
    return replace(problem, tables=tuple(tables))


def draw_tables(rng, count, prefix="t", **fields):
    rows = np.exp(rng.uniform(2, 15, count))
    pooling = np.exp(rng.uniform(0, 4, count))
    dims = rng.choice([16, 32, 64, 128], count)
    return tuple(
        Table(f"{prefix}{i}", int(rows[i]), int(dims[i]), (Feature(float(pooling[i])),), **fields) for i in range(count)
    )


def draw_problem(seed, count, world, hbm_share, local=None, **rules):
    """`hbm_share` is the cluster's HBM over the tables' weights."""
    tables = draw_tables(np.random.default_rng(seed), count)
    weights = sum(table.rows * table.dim * 4 for table in tables)
    return Problem(tables, create_cluster(world, hbm_share * weights / world + 64 * MIB, local), 512, **rules)
