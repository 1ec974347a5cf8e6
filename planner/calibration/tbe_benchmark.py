"""Builds a `LookupCase`'s TBEs on the local device, and times them on synthetic ids."""

from collections import defaultdict

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import CacheAlgorithm
from torchrec.distributed.embedding_sharding import group_tables
from torchrec.distributed.embedding_types import EmbeddingComputeKernel, ShardedEmbeddingTable
from torchrec.modules.embedding_configs import DataType, PoolingType

from ...kernels.timing.lookups import TbeInput, create_initialized_tbe
from ...kernels.timing.timers import LookupTime, time_lookups
from ..inputs.tables import Table
from ..schemes.compute_kernels import ComputeKernel
from ..traffic.synthetic import fit_zipf_exponent, sample_zipf_ranks, scatter_ranks
from .lookup_case import LookupCase


def _create_sharded_table(table: Table, kernel: ComputeKernel) -> ShardedEmbeddingTable:
    settings = table.settings
    params: dict[str, object] = {
        "optimizer": EmbOptimType(settings.optimizer),
        "output_dtype": SparseType(settings.output_dtype),
        "uvm_host_mapped": True,  # Managed memory can hang a GPU that others share. Its rows stay on the host too.
    }
    if kernel.caches:
        params.update(
            cache_load_factor=table.load_factor,
            cache_algorithm=CacheAlgorithm[settings.cache_algorithm.upper()],
            cache_precision=SparseType(settings.cache_precision or table.dtype),
        )
    return ShardedEmbeddingTable(
        num_embeddings=table.rows,
        embedding_dim=table.dim,
        name=table.name,
        data_type=DataType[table.dtype.upper()],
        feature_names=[f"{table.name}/{number}" for number in range(len(table.features))],
        pooling=PoolingType[table.pooling_mode.upper()],
        is_weighted=table.weighted,
        local_rows=table.rows,
        local_cols=table.dim,
        compute_kernel=EmbeddingComputeKernel(kernel.name),
        fused_params=params,
    )


class TbeBenchmark:
    def __init__(self, case: LookupCase, device: torch.device) -> None:
        collections = defaultdict(list)
        for table, kernel in zip(case.tables, case.kernels):
            collections[table.collection].append(_create_sharded_table(table, kernel))
        self._device = device
        self._random = np.random.default_rng(0)
        self._configs = [config for shards in collections.values() for config in group_tables([shards])[0]]
        self._tbes = [create_initialized_tbe(config, device) for config in self._configs]

    def time_case(self, case: LookupCase, steps: int) -> LookupTime:
        """`case` may differ from the one that was built in its traffic only."""
        traffic = {}
        for table in case.tables:
            assert table.miss_curve
            ids = sum(feature.pooling * (feature.batch_size or 1) for feature in table.features)
            traffic[table.name] = table, fit_zipf_exponent(table.rows, ids, table.miss_curve.distinct_ids)
        members = [[traffic[shard.name] for shard in config.embedding_tables] for config in self._configs]
        return time_lookups(
            self._tbes,
            ([self._create_batch(tbe_members) for tbe_members in members] for _ in range(steps)),
            self._device,
        )

    def _create_batch(self, members: list[tuple[Table, float]]) -> TbeInput:
        # A TBE's features all have as many bags, so a feature with fewer gets empty ones.
        bags = max(feature.batch_size or 1 for table, _ in members for feature in table.features)
        all_ids = []
        all_lengths = []
        for table, exponent in members:
            for feature in table.features:
                lengths = np.zeros(bags, np.int64)
                bag_count = feature.batch_size or 1
                fixed = float(feature.pooling).is_integer()
                lengths[:bag_count] = feature.pooling if fixed else self._random.poisson(feature.pooling, bag_count)
                all_ids.append(
                    scatter_ranks(sample_zipf_ranks(self._random, table.rows, exponent, lengths.sum()), table.rows)
                )
                all_lengths.append(lengths)
        ids = torch.from_numpy(np.concatenate(all_ids)).to(self._device)
        offsets = torch.from_numpy(np.concatenate([[0], *all_lengths]).cumsum()).to(self._device)
        weights = torch.ones(len(ids), device=self._device, requires_grad=True) if members[0][0].weighted else None
        return TbeInput(ids, offsets, weights)
