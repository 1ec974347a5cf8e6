"""Workloads that were timed on an H100, with analytic traffic statistics in place of a profile."""

from dataclasses import dataclass, replace

import numpy as np

from shardwright.planner.costs.skew import compute_zipf_curves, estimate_zipf_distinct
from shardwright.planner.inputs.hardware import PRESETS
from shardwright.planner.inputs.tables import Feature, MissCurve, Table
from shardwright.planner.inputs.tbe import TbeSettings

H100 = PRESETS["h100-80"]
# The Criteo Kaggle set's table heights, capped at 4 million, and Zipf exponents fitted to its distinct ids.
CRITEO_ROWS = [1460, 583, 4e6, 4e6, 305, 24, 12517, 633, 3, 93145, 5683, 4e6, 3194, 27, 14992, 4e6, 10, 5652, 2173, 4]
CRITEO_ROWS += [4e6, 18, 15, 4e6, 105, 142572]
CRITEO_EXPONENTS = [1.87, 1.28, 1.03, 1.08, 2.42, 4.13, 0.88, 2.25, 9.46, 1.08, 0.93, 1.04, 0.92, 2.56, 1.05, 1.06]
CRITEO_EXPONENTS += [3.32, 1.16, 1.48, 4.66, 1.05, 4.12, 3.07, 1.16, 2.32, 1.23]
MLPERF_POOLING = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]


@dataclass(frozen=True)
class ZipfWorkload:
    batch_size: int
    tables: list[tuple[float, float, int]]  # rows, Zipf exponent, pooling factor
    embedding_dim: int = 128
    sequence: bool = False

    def create_tables(self, world_size, **fields):
        mode, settings = "none" if self.sequence else "sum", TbeSettings("exact_row_wise_adagrad")
        tables = [
            Table(f"t{index}", int(rows), self.embedding_dim, (Feature(pooling),), pooling_mode=mode, settings=settings)
            for index, (rows, _, pooling) in enumerate(self.tables)
        ]
        return self.add_statistics([replace(table, **fields) for table in tables], world_size)

    def add_statistics(self, tables, world_size):
        result = []
        for table, (rows, exponent, pooling) in zip(tables, self.tables, strict=True):
            id_count = self.batch_size * pooling * world_size
            (distinct,), (factors,), (rates,) = compute_zipf_curves(np.array([rows]), np.array([id_count]), exponent)
            parts = tuple(float(estimate_zipf_distinct(rows, id_count / 2**power, exponent)) for power in (1, 2, 3))
            curve = MissCurve(tuple(factors), tuple(rates), distinct, distinct_in_parts=parts)
            result.append(replace(table, miss_curve=curve))
        return tuple(result)


WORKLOADS = {
    "criteo-128": ZipfWorkload(8192, list(zip(CRITEO_ROWS, CRITEO_EXPONENTS, [1] * 26))),
    "criteo-multi-hot": ZipfWorkload(8192, list(zip(CRITEO_ROWS, CRITEO_EXPONENTS, MLPERF_POOLING))),
    "histories": ZipfWorkload(1024, [(8e6, 1.05, 200), (1e5, 1.1, 200), (128, 1.0, 200), (4e6, 0.5, 1)], sequence=True),
    "cached": ZipfWorkload(8192, [(8e6, 1.05, 20)] * 4),
    "zch": ZipfWorkload(8192, [(250_000, 1.05, 1)] * 26),
}
