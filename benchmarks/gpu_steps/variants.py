"""Plans and shards a workload's model with TorchRec or with Shardwright."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import ShardingPlan

from shardwright.planner import Planner, profile_traffic
from shardwright.sharders import default_sharders
from support.differential.sharded import shard_on_device

from .links import NETWORK_BYTES_PER_SECOND
from .models import DlrmLoss, FreeLoss, Model, build_collection
from .workloads import Workload, generate_features

LIBRARIES = "torchrec", "shardwright"
FORCED_TYPES = "table_wise", "row_wise", "row_exchange"
OPTIONS = {
    **dict.fromkeys(FORCED_TYPES, "the tables take the named sharding types in turn"),
    "exact": "only table-wise and row-wise sharding, which do not change training",
    "network": "plan for one GPU per host, on the modelled network",
    "dlrm": "a whole DLRM-DCNv2 step, with the dense all-reduce",
    "adam": "Adam in place of row-wise Adagrad",
    "dedup": "use_index_dedup",
    "prefetch": "the prefetch pipeline",
    "uncached": "the fused_uvm kernel, for a cached workload",
    "adaptive": "the adaptive_cache kernel, for a cached workload",
}
HBM_BYTES = 78 * 2**30
PROFILED_BATCH_COUNT = 8


@dataclass(frozen=True)
class Variant:
    library: str
    options: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Variant":
        """`text` is a library followed by options, such as "torchrec+exact+prefetch"."""
        library, *options = text.split("+")
        if library not in LIBRARIES:
            raise ValueError(f"unknown library {library!r}; expected one of {', '.join(LIBRARIES)}")
        if unknown := [option for option in options if option not in OPTIONS]:
            raise ValueError(f"unknown option {unknown[0]!r}; expected one of {', '.join(OPTIONS)}")
        return cls(library, tuple(options))

    def __str__(self) -> str:
        return "+".join((self.library, *self.options))

    def get_sharding_types(self, table_index: int) -> list[str] | None:
        if forced_types := [option for option in self.options if option in FORCED_TYPES]:
            return [forced_types[table_index % len(forced_types)]]
        return ["table_wise", "row_wise"] if "exact" in self.options else None

    def get_compute_kernels(self, workload: Workload) -> list[str] | None:
        if workload.cache_load_factor is None:
            return None
        if "adaptive" in self.options:
            return ["adaptive_cache"]
        return ["fused_uvm" if "uncached" in self.options else "fused_uvm_caching"]


class ModelFactory:
    """Plans once, and builds any number of equal sharded models. Every rank must take part."""

    def __init__(self, variant: Variant, workload: Workload, device: torch.device) -> None:
        self.variant = variant
        self.workload = workload
        self.device = device
        self._sharders = self._create_sharders()
        self._plan = self._create_plan()

    def count_sharding_types(self) -> Counter:
        return Counter(entry.sharding_type for tables in self._plan.plan.values() for entry in tables.values())

    def build_model(self) -> DistributedModelParallel:
        loss = DlrmLoss(self.workload, self.device) if "dlrm" in self.variant.options else FreeLoss()
        model = Model(build_collection(self.workload, dist.get_world_size()), loss)
        return shard_on_device(self.device, model, self._plan, self._sharders)

    def _create_sharders(self) -> list:
        options = self.variant.options
        optimizer = EmbOptimType.ADAM if "adam" in options else EmbOptimType.EXACT_ROWWISE_ADAGRAD
        fused_params = {"optimizer": optimizer, "learning_rate": 0.01, "eps": 1e-4, "uvm_host_mapped": True}
        if self.workload.cache_load_factor is not None:
            fused_params["cache_load_factor"] = self.workload.cache_load_factor
            fused_params["prefetch_pipeline"] = "prefetch" in options
        if self.variant.library == "shardwright":
            return default_sharders(fused_params, use_index_dedup="dedup" in options)
        pooled_sharder = EmbeddingBagCollectionSharder(fused_params=fused_params)
        sequence_sharder = EmbeddingCollectionSharder(fused_params, use_index_dedup="dedup" in options)
        return [pooled_sharder, sequence_sharder, ManagedCollisionEmbeddingBagCollectionSharder(pooled_sharder)]

    def _create_plan(self) -> ShardingPlan:
        """The plan is for H100s on every device, so that a CPU rehearses the same code."""
        variant, workload, world_size = self.variant, self.workload, dist.get_world_size()
        link_options = {"local_world_size": world_size}
        if "network" in variant.options:
            link_options = {"local_world_size": 1, "inter_host_bw": NETWORK_BYTES_PER_SECOND / 1000}
        topology = Topology(world_size, "cuda", HBM_BYTES, 2**40, **link_options)
        model = Model(build_collection(workload, world_size), FreeLoss())
        constraints = {
            f"t{index}": ParameterConstraints(pooling_factors=[table.pooling_factor])
            for index, table in enumerate(workload.tables)
        }
        if variant.library == "shardwright" and dist.get_rank() == 0:
            sample = generate_features(workload, PROFILED_BATCH_COUNT, seed=999, device=self.device)
            constraints |= profile_traffic(model, [features.to(torch.device("cpu")) for features in sample])
        kernels = variant.get_compute_kernels(workload)
        constraints = {
            name: replace(constraint, sharding_types=variant.get_sharding_types(index), compute_kernels=kernels)
            for index, (name, constraint) in enumerate(constraints.items())
        }
        if variant.library == "shardwright":
            planner = Planner(topology, workload.batch_size, constraints=constraints, hardware="h100-80", quiet=True)
        else:
            planner = EmbeddingShardingPlanner(topology, workload.batch_size, constraints=constraints)
        return planner.collective_plan(model, self._sharders, dist.group.WORLD)
