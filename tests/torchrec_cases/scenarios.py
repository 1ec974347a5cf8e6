"""Small sharded models for black-box tests, and a runner that shares one launch of ranks among scenarios."""

import faulthandler
import traceback

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from shardwright.sharders import default_sharders
from support.models import CPU, ROW_EXCHANGE, Model, collection, plan_for, random_batch, zch
from support.ranks import run_ranks

SCENARIO_TIMEOUT_SECONDS = 60
ROW_COUNTS = {"a": 40, "b": 23, "c": 31}
# For tables a, b and c. Two tables share a TBE on rank 0 wherever possible.
PLACEMENTS = {
    "table_wise": [sharding_plan.table_wise(0), sharding_plan.table_wise(0), sharding_plan.table_wise(1)],
    "column_wise": [sharding_plan.column_wise(ranks) for ranks in ([0, 1], [0, 0], [1, 0])],
    "row_wise": [sharding_plan.row_wise()] * 3,
    "table_row_wise": [sharding_plan.table_row_wise(0)] * 3,
    "grid_shard": [sharding_plan.grid_shard([0])] * 3,
    "data_parallel": [sharding_plan.data_parallel()] * 3,
    "row_exchange": [ROW_EXCHANGE] * 3,
    "mixed": [ROW_EXCHANGE, sharding_plan.table_wise(0), sharding_plan.row_wise()],
}
_ZCH_LAYOUTS = "table_wise", "row_wise", "row_exchange", "mixed"
LAYOUTS = {
    "pooled": tuple(PLACEMENTS),
    "sequence": (*_ZCH_LAYOUTS, "column_wise"),
    "feature_processed": ("table_wise", "row_exchange"),
    "zch_pooled": _ZCH_LAYOUTS,
    "zch_sequence": _ZCH_LAYOUTS,
}
MODELS = [(kind, layout) for kind, layouts in LAYOUTS.items() for layout in layouts]


def build_collection(kind, **options):
    is_sequence = kind.endswith("sequence")
    if kind.startswith("zch"):
        return zch(ROW_COUNTS, is_sequence, **options)
    if kind == "feature_processed":
        processors = PositionWeightedModuleCollection(dict.fromkeys(ROW_COUNTS, 4))
        return FeatureProcessedEmbeddingBagCollection(collection(ROW_COUNTS, weighted=True, **options), processors)
    return collection(ROW_COUNTS, is_sequence, **options)


def build_model(kind, layout, fused_params=None, sharders=None, **options):
    torch.manual_seed(0)
    sharders = sharders or default_sharders({"learning_rate": 0.013, **(fused_params or {})})
    return shard_collection(build_collection(kind, **options), layout, sharders)


def shard_collection(module, layout, sharders, **options):
    plan = plan_for(module, dict(zip(ROW_COUNTS, PLACEMENTS[layout])), sharders, dist.get_world_size())
    model = Model(module)
    model.dense = nn.Parameter(torch.ones(1))  # TorchRec's tracker needs the DistributedDataParallel wrapper.
    return DistributedModelParallel(model, None, CPU, plan, sharders, **options)


def make_batch(step, id_count=23):
    return random_batch(ROW_COUNTS, id_count, seed=10 * step + dist.get_rank())


def get_table_keys(model):
    """{table name: state-dict key}"""
    return {key.split(".")[-2]: key for key in model.state_dict() if key.endswith(".weight")}


def copy_local_rows(value):
    """This rank's rows of a sharded or replicated tensor in ascending order, with column blocks side by side."""
    if not isinstance(value, ShardedTensor):
        return value.detach().clone()
    blocks_by_row = {}
    for local_shard in sorted(value.local_shards(), key=lambda local_shard: local_shard.metadata.shard_offsets):
        blocks_by_row.setdefault(local_shard.metadata.shard_offsets[0], []).append(local_shard.tensor.detach())
    rows = [torch.column_stack(blocks) for blocks in blocks_by_row.values()]
    return torch.cat(rows) if rows else torch.empty(0, 1)


def gather_tensor(value):
    """The whole tensor, on every rank."""
    if not isinstance(value, ShardedTensor):
        return value.detach().clone()
    whole = torch.zeros(value.size(), dtype=value.dtype)
    for local_shard in value.local_shards():
        offsets, sizes = local_shard.metadata.shard_offsets, local_shard.metadata.shard_sizes
        whole[tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes))] = local_shard.tensor.detach()
    dist.all_reduce(whole)
    return whole


def name_scenario(scenario):
    function, *arguments = scenario
    return "-".join([function.__name__.removeprefix("check_"), *map(str, arguments)])


def _run_on_rank(scenarios):
    tracebacks = {}
    for scenario in scenarios:
        faulthandler.dump_traceback_later(SCENARIO_TIMEOUT_SECONDS, exit=True, file=2)
        try:
            scenario[0](*scenario[1:])
        except BaseException:  # pytest's own failures are no `Exception`.
            tracebacks[name_scenario(scenario)] = f"Rank {dist.get_rank()}: {traceback.format_exc()}"
            print(name_scenario(scenario), traceback.format_exc(), flush=True)  # The other ranks may now time out.
        dist.barrier()
    faulthandler.cancel_dump_traceback_later()
    return tracebacks


def run_scenarios(scenarios, request, **options):
    """Call each `(function, *arguments)` on every rank, if pytest selected it. Returns tracebacks by scenario name."""
    test_names = {item.name for item in request.session.items if item.module is request.module}
    scenarios = [scenario for scenario in scenarios if f"test_scenario[{name_scenario(scenario)}]" in test_names]
    tracebacks = {}
    for rank_tracebacks in run_ranks(_run_on_rank, scenarios, quiet=True, **options):
        tracebacks = rank_tracebacks | tracebacks
    return tracebacks


def gather_weights(model):
    state = model.state_dict()
    return {name: gather_tensor(state[key]) for name, key in get_table_keys(model).items()}
