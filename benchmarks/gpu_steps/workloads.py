"""The workloads' tables and batches."""

from dataclasses import dataclass, replace

import torch
from torchrec import KeyedJaggedTensor


@dataclass(frozen=True)
class TableSpec:
    row_count: int  # For a ZCH table, the number of raw ids.
    skew: float  # The exponent of the ids' Zipf distribution.
    pooling_factor: int = 1
    embedding_dim: int = 128


@dataclass(frozen=True)
class Workload:
    tables: tuple[TableSpec, ...]
    batch_size: int = 8192
    is_sequence: bool = False
    is_ragged: bool = False  # Bag lengths are uniform from 0 to twice the pooling factor.
    cache_load_factor: float | None = None
    zch_size: int | None = None
    eviction_interval: int = 10
    warmup_steps: int = 4  # Caches and ZCH tables need enough to fill.

    def scale(self, factor: float) -> "Workload":
        """Multiply row counts and the batch size by `factor`."""
        return replace(
            self,
            tables=tuple(replace(table, row_count=max(3, int(table.row_count * factor))) for table in self.tables),
            batch_size=max(4, int(self.batch_size * factor)),
            zch_size=self.zch_size and max(1, int(self.zch_size * factor) // 48) * 48 if factor < 1 else self.zch_size,
            warmup_steps=max(1, int(self.warmup_steps * min(factor, 1))),
        )


# The row counts of the Criteo Kaggle set, with those above 200,000 set to 4 million. Each skew is fitted to the
# table's distinct ids in the set's first 1,999 samples. The pooling factors are those of MLPerf's DLRM-DCNv2.
_LARGE = 4_000_000
_CRITEO_TABLES = (
    *((1460, 1.87, 3), (583, 1.28, 2), (_LARGE, 1.03, 1), (_LARGE, 1.08, 2), (305, 2.42, 6), (24, 4.13, 1)),
    *((12517, 0.88, 1), (633, 2.25, 1), (3, 9.46, 1), (93145, 1.08, 7), (5683, 0.93, 3), (_LARGE, 1.04, 8)),
    *((3194, 0.92, 1), (27, 2.56, 6), (14992, 1.05, 9), (_LARGE, 1.06, 5), (10, 3.32, 1), (5652, 1.16, 1)),
    *((2173, 1.48, 1), (4, 4.66, 12), (_LARGE, 1.05, 100), (18, 4.12, 27), (15, 3.07, 10), (_LARGE, 1.16, 3)),
    *((105, 2.32, 1), (142572, 1.23, 1)),
)
_MULTI_HOT = tuple(TableSpec(*table) for table in _CRITEO_TABLES)
_ONE_HOT = tuple(replace(table, pooling_factor=1) for table in _MULTI_HOT)
_MIXED_WIDTHS = tuple(
    replace(table, embedding_dim=16 << min(len(str(table.row_count)) // 2, 3)) for table in _MULTI_HOT
)  # From 16 to 128, growing with the row count.


def _repeat_tables(*groups: tuple[int, float, int, int], embedding_dim: int = 128) -> tuple[TableSpec, ...]:
    """Each group is (row count, skew, pooling factor, table count)."""
    return tuple(TableSpec(*table, embedding_dim) for *table, count in groups for _ in range(count))


_HISTORIES = _repeat_tables((8_000_000, 1.05, 200, 1), (100_000, 1.1, 200, 1), (128, 1.0, 200, 1), (_LARGE, 0.5, 1, 1))
_MANY_TABLES = _repeat_tables(
    *((1_000_000, 1.05, 1, 20), (1_000_000, 1.05, 20, 10), (50_000, 1.1, 1, 50), (50_000, 1.1, 8, 20)),
    *((500, 1.3, 1, 80), (500, 1.3, 4, 20)),
    embedding_dim=64,
)
_ZCH = Workload(_repeat_tables((8_000_000, 1.05, 1, 26)), zch_size=250_000, warmup_steps=72)
_ZCH_ONE_TABLE = replace(_ZCH, tables=_repeat_tables((100_000_000, 1.0, 26, 1)), zch_size=6_500_000)

WORKLOADS = {
    "criteo-128": Workload(_ONE_HOT),
    "criteo-16": Workload(tuple(replace(table, embedding_dim=16) for table in _ONE_HOT)),
    "criteo-multi-hot": Workload(_MULTI_HOT),
    "criteo-ragged": Workload(_MULTI_HOT, is_ragged=True),
    "criteo-mixed-widths": Workload(_MIXED_WIDTHS),
    "histories": Workload(_HISTORIES, 1024, is_sequence=True),
    "histories-ragged": Workload(_HISTORIES, 1024, is_sequence=True, is_ragged=True),
    "many-tables": Workload(_MANY_TABLES, 2048),
    "uniform": Workload(_repeat_tables((2_000_000, 0, 1, 4), (2_000_000, 0, 4, 2), (2_000_000, 0, 20, 2))),
    "cached": Workload(_repeat_tables((8_000_000, 1.05, 20, 4)), cache_load_factor=0.1, warmup_steps=192),
    "cached-one-hot": Workload(
        _repeat_tables((8_000_000, 1.05, 1, 4)), 65536, cache_load_factor=0.05, warmup_steps=192
    ),
    "zch": _ZCH,
    "zch-every-step": replace(_ZCH, eviction_interval=1),
    "zch-one-table": _ZCH_ONE_TABLE,
    "zch-one-table-every-step": replace(_ZCH_ONE_TABLE, eviction_interval=1),
}


def generate_features(workload: Workload, count: int, seed: int, device: torch.device) -> list[KeyedJaggedTensor]:
    """`count` batches of Zipf ids, scattered over each table. Table `t<i>` is read by feature `f<i>`."""
    generator, shape = torch.Generator(device).manual_seed(seed), (count, workload.batch_size)
    ids_by_table, lengths_by_table = [], []
    for table in workload.tables:
        lengths = torch.full(shape, table.pooling_factor, dtype=torch.int32, device=device)
        if workload.is_ragged:
            lengths.random_(2 * table.pooling_factor + 1, generator=generator)
        id_counts = lengths.sum(1).tolist()
        mass = torch.arange(1, table.row_count + 1, dtype=torch.float64, device=device).pow_(-table.skew).cumsum_(0)
        draws = torch.rand(sum(id_counts), dtype=torch.float64, device=device, generator=generator)
        ids = torch.searchsorted(mass, draws * mass[-1]) * 2_147_483_647 % table.row_count
        ids_by_table.append(ids.split(id_counts))
        lengths_by_table.append(lengths)
    keys = [f"f{index}" for index in range(len(workload.tables))]
    return [
        KeyedJaggedTensor(keys, torch.cat(ids), lengths=torch.cat(lengths), length_per_key=list(map(len, ids)))
        for ids, lengths in zip(zip(*ids_by_table), zip(*lengths_by_table))
    ]
