"""What test_curves.py shares with other test files."""

import numpy as np

from shardwright.planner.traffic.profiler import TrafficProfiler
from shardwright.planner.traffic.tables import FeatureIds, ProfiledTable

ROWS = 50_000
BATCH = 512


def profile_batches(batches, rows=ROWS, **table):
    profiler = TrafficProfiler([ProfiledTable("t", rows, ("f",), **table)])
    for ids in batches:
        profiler.add({"f": FeatureIds(ids, np.ones(len(ids), int))}, len(ids))
    return profiler.finish().tables["t"]
