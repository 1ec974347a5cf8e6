"""Generated models and clusters for the planning benchmarks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.types import CacheParams, CacheStatistics
from torchrec.optim import RowWiseAdagrad

from shardwright.planner.inputs.hardware import BYTES_PER_MS, PRESETS

RESERVED = 0.15


class PowerLawMisses(CacheStatistics):
    def __init__(self, distinct_ids: float, exponent: float) -> None:
        self._distinct_ids, self._exponent = distinct_ids, exponent

    @property
    def expected_lookups(self) -> float:
        return self._distinct_ids

    def expected_miss_rate(self, clf: float) -> float:
        return 1 - clf**self._exponent

    @property
    def cacheability(self) -> float:
        return self._exponent / (1 + self._exponent)  # the area under the curve


@dataclass(frozen=True)
class Case:
    """Heights and pooling factors are log-normal; the links are an A100 cluster's."""

    tables: int
    world: int
    hbm_share: float | None = None  # usable HBM over the tables' weights; None is an A100's 78 GiB
    statistics: bool = False
    batch_size: int = 2048
    seed: int = 0

    @property
    def name(self) -> str:
        return f"{self.tables} x {self.world}" + ", tight" * bool(self.hbm_share) + ", statistics" * self.statistics

    def build(self, tables: int | None = None) -> tuple[nn.Module, list[Any], dict[str, Any]]:
        """The model (or its first `tables`), its sharders, and the arguments that both planners take."""
        rng = np.random.default_rng([self.seed, self.tables])
        rows = rng.lognormal(13.5, 2.2, self.tables).clip(4, 5e7).astype(int)
        dims, pooling = rng.choice([32, 64, 128, 256], self.tables), rng.lognormal(1.4, 1.4, self.tables).clip(1, 300)
        configs, constraints = [], {}
        for index, exponent in enumerate(rng.uniform(0.05, 0.5, self.tables)[:tables]):
            name, ids = f"table_{index}", float(pooling[index])
            configs.append(EmbeddingBagConfig(int(rows[index]), int(dims[index]), name, feature_names=[name]))
            stats = PowerLawMisses(min(rows[index], 0.3 * ids * self.batch_size * self.world), exponent)
            cache = CacheParams(stats=stats, prefetch_pipeline=True) if self.statistics else None
            constraints[name] = ParameterConstraints(pooling_factors=[ids], cache_params=cache)
        model = nn.ModuleDict({"sparse": EmbeddingBagCollection(configs, device=torch.device("meta"))})
        _apply_optimizer_in_backward(RowWiseAdagrad, model.parameters(), {"lr": 0.01})

        gpu = PRESETS["a100-80"]
        tight = self.hbm_share and int(self.hbm_share * 4 * (rows @ dims) / self.world / (1 - RESERVED))
        topology = Topology(
            self.world,
            "cuda",
            hbm_cap=tight or gpu.hbm_bytes,
            ddr_cap=256 * 2**30,
            ssd_cap=0,
            local_world_size=min(self.world, 8),
            hbm_mem_bw=gpu.memory_bandwidth * BYTES_PER_MS,
            hbm_to_ddr_mem_bw=gpu.host_link_bandwidth * BYTES_PER_MS,
            intra_host_bw=gpu.intra_host_bandwidth * BYTES_PER_MS,
            inter_host_bw=gpu.inter_host_bandwidth * BYTES_PER_MS,
            created_by_factory=True,
        )
        arguments = {
            "topology": topology,
            "batch_size": self.batch_size,
            "constraints": constraints,
            "storage_reservation": FixedPercentageStorageReservation(RESERVED),
        }
        return model, [EmbeddingBagCollectionSharder({"prefetch_pipeline": self.statistics})], arguments
