"""Random tables and traffic to time."""

from dataclasses import replace

import numpy as np

from ..inputs.tables import Feature, Table
from ..inputs.tbe import TbeSettings
from ..schemes.compute_kernels import DENSE, FUSED
from ..traffic.synthetic import estimate_distinct_ids
from .lookup_case import UNSTACKED_SUPPORT, LookupCase, with_distinct_ids

OPTIMIZERS = {"sgd": "exact_sgd", "row_wise": "exact_row_wise_adagrad", "adagrad": "exact_adagrad", "adam": "adam"}
WIDTHS = (4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
EXPONENTS = (0.0, 0.6, 0.9, 1.05, 1.3)
MAX_WEIGHTS, MAX_IDS, MAX_BAGS = 48e6, 160e3, 32e3  # on CPU; a GPU takes GPU_SCALE times as many
GPU_SCALE = 6
MIN_ROUNDS = 2
BATCHES_PER_MODEL = 4  # building tables takes longer than timing them


def list_lookup_kinds(device: str) -> list[str]:
    """Those that run on the device. On CPU, only row-wise Adagrad has a faster path for tables with one feature."""
    states = [state for state in OPTIMIZERS if device == "cuda" or state != "adam"]
    pooled = [f"pooled {dtype} {state}" for dtype in ("fp32", "fp16") for state in states]
    pooled = [kind for kind in pooled if kind != "pooled fp16 adam"]  # FBGEMM's CUDA kernel can fail on it.
    sequence = [*(f"sequence fp32 {state}" for state in states), "sequence fp16 row_wise"]
    return [*pooled, *sequence, "shared fp32 row_wise", "dense fp32 sgd"]


def draw_log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(max(low, high)))))


def draw_tables(random: np.random.Generator, kind: str, scale: float) -> LookupCase:
    layout, dtype, state = kind.split()
    count = int(random.choice([1, 2, 3, 6]))
    widths = random.choice(WIDTHS, 1 if layout == "sequence" else count).tolist() * count
    weights = MAX_WEIGHTS * scale / count / (8 if layout == "dense" else 1)
    tables = [
        Table(
            f"table_{number}",
            int(max(1, min(draw_log_uniform(random, 100, 2e7 * scale), weights / width))),
            width,
            (Feature(),) * (2 if layout == "shared" else 1),
            dtype=dtype,
            pooling_mode="none" if layout == "sequence" else "sum",
            settings=TbeSettings(OPTIMIZERS[state]),
            support=UNSTACKED_SUPPORT,
        )
        for number, width in enumerate(widths[:count])
    ]
    return LookupCase(tuple(tables), (DENSE if layout == "dense" else FUSED,) * count)


def draw_traffic(random: np.random.Generator, case: LookupCase, scale: float) -> LookupCase:
    features = sum(len(table.features) for table in case.tables)
    max_ids = MAX_IDS * scale / features / (6 if case.tables[0].is_sequence else 1)
    bags = int(draw_log_uniform(random, 256, MAX_BAGS * scale / features**0.5))
    tables = []
    for table in case.tables:
        pooling = draw_log_uniform(random, min(0.1, max_ids / bags), min(100, max_ids / bags))
        pooling = max(1, round(pooling)) if random.random() < 0.5 and max_ids >= bags else pooling
        distinct = estimate_distinct_ids(table.rows, random.choice(EXPONENTS), pooling * bags * len(table.features))
        table = replace(table, features=(Feature(pooling, batch_size=bags),) * len(table.features))
        tables.append(with_distinct_ids(table, distinct))
    return replace(case, tables=tuple(tables))
