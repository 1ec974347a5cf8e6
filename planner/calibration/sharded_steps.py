"""Small sharded models that the cost model can estimate and the local ranks can train."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from ...kernels.timing.steps import PipelinedStep, TimedTable, create_pipelined_step
from ...sharders import default_sharders
from ..inputs.cluster import Cluster
from ..inputs.hardware import Hardware
from ..inputs.problem import Problem
from ..inputs.sharder_support import SHARDWRIGHT_CAPABILITIES, TORCHREC_CAPABILITIES, SharderSupport
from ..inputs.tables import Table
from ..inputs.tbe import TbeSettings
from ..planning.core import Plan, evaluate_plan
from ..schemes.compute_kernels import FUSED
from ..schemes.scheme import Placement, Scheme

OPTIMIZER = EmbOptimType.EXACT_ROWWISE_ADAGRAD


@dataclass(frozen=True)
class ShardedCase:
    """All tables are pooled, or all are sequences. Table i, if it is on one rank, is on rank i modulo their count."""

    tables: Sequence[Table]
    schemes: Sequence[Scheme]
    uses_runtime: bool

    def estimate(self, hardware: Hardware, batch_size: int) -> Plan:
        world_size = dist.get_world_size()
        cluster = Cluster.create_uniform(hardware, world_size, get_local_size(world_size), 0, 0)
        support = SharderSupport(capabilities=SHARDWRIGHT_CAPABILITIES if self.uses_runtime else TORCHREC_CAPABILITIES)
        tables = tuple(replace(table, support=support, settings=TbeSettings(OPTIMIZER.value)) for table in self.tables)
        placements = []
        for index, (table, scheme) in enumerate(zip(tables, self.schemes, strict=True)):
            span = scheme.get_span(cluster)
            ranks = tuple((index * span + part) % world_size for part in range(span))
            placements.append(Placement(scheme, FUSED, ranks, scheme.split_rows(table, span), (table.dim,)))
        return evaluate_plan(Problem(tables, cluster, batch_size), placements)

    def create_step(self, device: torch.device) -> PipelinedStep:
        """Every rank must call it."""
        collections: dict[str, list[TimedTable]] = {}
        for index, (table, scheme) in enumerate(zip(self.tables, self.schemes, strict=True)):
            timed = TimedTable(table.name, table.rows, table.dim, scheme.name, index % dist.get_world_size())
            collections.setdefault(table.collection, []).append(timed)
        fused_params = {"optimizer": OPTIMIZER}
        if self.uses_runtime:
            sharders = default_sharders(fused_params)
        else:
            sharders = [EmbeddingBagCollectionSharder(fused_params), EmbeddingCollectionSharder(fused_params)]
        return create_pipelined_step(list(collections.values()), self.tables[0].is_sequence, sharders, device)
