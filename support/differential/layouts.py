"""The ways to plan a case. A layout's name with the prefix `stock:` runs under TorchRec's own sharders."""

import re
from dataclasses import dataclass, replace
from random import Random

from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams

from shardwright.planner import Planner, profile_traffic
from shardwright.planner.schemes.registry import SCHEMES
from shardwright.sharders import default_sharders

from .cases import Case, Optimizer, generate_batches
from .models import build_features, get_fused_params

# Name: (ranks, ranks per host).
TOPOLOGIES = {"1": (1, 1), "2": (2, 2), "3": (3, 3), "4": (4, 4), "2x2": (4, 2)}
UNCONSTRAINED_LAYOUTS = ("default", "tuned", "profiled", "stock:default", "stock:tuned")
SHARDING_TYPES = tuple(
    sharding_type
    for sharding_type in sorted(SCHEMES)
    if any(sharding_type in sharder.sharding_types("cpu") for sharder in default_sharders())
)
LAYOUTS = (*UNCONSTRAINED_LAYOUTS, *SHARDING_TYPES, "mixed")
GPU_KERNELS = "fused", "fused_uvm", "fused_uvm_caching"


@dataclass(frozen=True)
class Trial:
    generated_case: Case
    topology: str
    layout: str
    device: str = "cpu"  # With "cuda:0", all ranks share that GPU.

    @property
    def uses_torchrec_sharders(self):
        return self.layout.startswith("stock:")

    @property
    def case(self):
        if not self.uses_torchrec_sharders:
            return self.generated_case
        # TorchRec's parameter groups depend on the rank, and it cannot accumulate gradients.
        case = replace(self.generated_case, scheduler=None, resume_step=None, optimizer_in_backward=True)
        case = replace(
            case, collections=tuple(_restrict_to_torchrec(case, collection) for collection in case.collections)
        )
        if self.device != "cpu":  # Row shards misread ids out of range, and gloo cannot gather unequal batches.
            is_one_rank = self.topology == "1"  # Variable batch per feature also makes the gathered sizes unequal.
            collections = [
                replace(collection, variable_batch=collection.variable_batch and is_one_rank)
                for collection in case.collections
            ]
            return replace(case, collections=tuple(collections), out_of_range=False, split="even", sample_count=12)
        if case.split == "idle" and any(part.variable_batch or not part.pooled for part in case.collections):
            # They need a sample on every rank.
            return replace(case, split="uneven", sample_count=max(case.sample_count, 5))
        return case

    def __str__(self):
        return f"--first-seed {self.generated_case.seed} --world {self.topology} --layout {self.layout}"


def _restrict_to_torchrec(case, collection):
    """Removes the features that TorchRec's sharders support under no plan."""
    # They ignore `requires_grad`, so their users freeze a table with a learning rate of 0.
    tables = tuple(
        replace(table, frozen=False, table_optimizer=Optimizer(learning_rate=0.0)) if table.frozen else table
        for table in collection.tables
    )
    # On CPU, a variable batch fails where a rank has several TBEs.
    has_one_tbe = len({(table.dtype, table.pooling, table.table_optimizer) for table in tables}) == 1
    # Nor sequences, nor Adagrad.
    allows_variable_batch = collection.pooled and has_one_tbe and case.get_optimizer(tables[0]).name != "adagrad"
    return replace(collection, tables=tables, variable_batch=collection.variable_batch and allows_variable_batch)


def build_sharders(trial):
    params = get_fused_params(trial.case)
    sharders = default_sharders(params, optimizer_in_backward=trial.case.optimizer_in_backward)
    if trial.uses_torchrec_sharders:  # Shardwright's remain for ZCH, for which TorchRec has no sharder on CPU.
        sharders += [
            EmbeddingBagCollectionSharder(dict(params)),
            EmbeddingCollectionSharder(dict(params)),
            FeatureProcessedEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder(dict(params))),
        ]
    return {sharder.module_type: sharder for sharder in sharders}


def create_plan(trial, model, sharders):
    """The plan, and the names of the tables whose sharding type was constrained."""
    case, layout = trial.case, trial.layout.removeprefix("stock:")
    world_size, local_world_size = TOPOLOGIES[trial.topology]
    device = trial.device.partition(":")[0]
    layout_constraints = (
        {} if layout in UNCONSTRAINED_LAYOUTS else _create_layout_constraints(case, layout, model, sharders, device)
    )
    traffic_constraints = _create_traffic_constraints(case, layout, model)
    while True:
        topology = Topology(world_size, device, local_world_size=local_world_size)
        planner = Planner(
            topology, case.planned_batch_size, constraints={**traffic_constraints, **layout_constraints}, quiet=True
        )
        try:
            sharding_plan = planner.collective_plan(model, list(sharders.values()))
            if layout == "mixed":
                sharding_plan = _use_adaptive_caches(sharding_plan, case.seed)
            return sharding_plan, set(layout_constraints)
        except PlannerError as error:
            # A table may be unable to take a type that its sharder offers. The other tables keep theirs.
            rejected_tables = layout_constraints.keys() & re.findall(r"\w+", str(error))
            if not rejected_tables:
                raise
            del layout_constraints[min(rejected_tables)]


def _use_adaptive_caches(sharding_plan, seed):
    """Moves half of the fused tables to the adaptive cache, which the planner does not offer on CPU."""
    random = Random(seed)
    for entry in (entry for tables in sharding_plan.plan.values() for entry in tables.values()):
        if entry.compute_kernel == "fused" and random.random() < 0.5:
            entry.compute_kernel, entry.cache_params = "adaptive_cache", CacheParams(load_factor=0.01)
    return sharding_plan


def _create_layout_constraints(case, layout, model, sharders, device):
    random, constraints = Random(case.seed), {}
    for collection, module in zip(case.collections, model.sparse):
        supported_types = [
            sharding_type
            for sharding_type in SHARDING_TYPES
            if sharding_type in sharders[type(module)].sharding_types(device)
        ]
        for table in collection.tables:
            sharding_type = random.choice(supported_types) if layout == "mixed" else layout
            if sharding_type in supported_types:
                constraints[table.name] = ParameterConstraints(
                    sharding_types=[sharding_type],
                    compute_kernels=[random.choice(GPU_KERNELS)]
                    if device == "cuda" and sharding_type != "data_parallel"
                    else None,
                    min_partition=random.choice([None, 4]),
                    pooling_factors=[table.pooling_factor] * len(table.features),
                )
    return constraints


def _create_traffic_constraints(case, layout, model):
    if layout == "tuned":
        return {
            table.name: ParameterConstraints(pooling_factors=[table.pooling_factor] * len(table.features))
            for table in case.tables
        }
    constraints = {}
    for collection, module in zip(case.collections, model.sparse) if layout == "profiled" else ():
        batches = [
            build_features(case, collection, batch, slice(None)) for step in generate_batches(case) for batch in step
        ]
        constraints.update(profile_traffic(module, batches))
    return constraints
