"""The private names that sharders/ and kernels/ use: where they may stand, and that the stock objects have them."""

import ast
import importlib
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import sharding_plan as place
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_tower_sharding import EmbeddingTowerCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.sharding.rw_sharding import RwSparseFeaturesDist
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_metrics import ScalarLogger
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import DistanceLFU_EvictionPolicy
from torchrec.optim.keyed import OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from shardwright.sharders import default_sharders
from shardwright.sharders.runtime.collection import ShardedCollection
from support.models import CPU, collection, random_batch, shard, stock_sharders, tbes, zch
from support.ranks import run_ranks
from tests.sharders.private_names import all_uses, uses_in

HOMES = {
    "kernels/private.py",
    "kernels/timing/lookups.py",
    # These subclass a TorchRec class.
    "kernels/zch/slots.py",
    *(f"sharders/collections/{name}.py" for name in ("embedding_towers", "snapshots")),
    *(f"sharders/runtime/{name}.py" for name in ("collection", "context", "pooled")),
    "sharders/plain.py",
    "sharders/tracking.py",
    "sharders/checkpoint/private.py",
    *(f"sharders/zch/{name}.py" for name in ("modules", "input_dist")),
}
COLLECTION = "_lookups _table_name_to_config _optim _env _free_features_storage_early"
# The attributes of each of `stock_objects`.
CONTRACTS = {
    "torch": "_C _amp_foreach_non_finite_check_and_unscale_",
    "torch._C": "_autograd _profiler _disabled_torch_function_impl",
    "torch._C._profiler": "_RecordFunctionFast",
    "torch._C._autograd": "_get_current_graph_task_keep_graph",
    "torch.cuda": "_sleep",
    "torch.utils": "_pytree",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
    "torch.nn.init": "_calculate_fan_in_and_fan_out",
    "parameter with an optimizer": "_version _in_backward_optimizers _optimizer_kwargs",
    "sharded tensor": "_process_group _init_from_local_shards_and_global_metadata",
    "batch": "_values _weights _lengths _offsets _jt_dict",
    "model": "_ddp_wrapped _data_parallel_wrapper _modules _parameters _buffers",
    "bags": f"{COLLECTION} _embedding_bag_configs",
    "sequences": COLLECTION,
    "pooled output": "_wait_impl",
    "optimizer wrapper": "_optimizer",
    "warmup optimizer": "_warmup_param",
    "tbe optimizer": "_emb_module",
    "tbe": "_prefetch _init_uvm_cache_stats",
    "input with buckets": "_world_size _feature_block_sizes_tensor _feature_total_num_blocks_tensor",
    "sharder": "_fused_params",
    "sharded processed collection": "_row_wise_sharded _embedding_bag_collection",
    "processed collection": "_feature_processors",
    "kernel": "_config",
    "delta tracker": "_mode",
    "towers sharder": "_tower_sharder",
    "towers": "_cross_pg",
    "sharded zch": "_embedding_module _managed_collision_collection _table_to_tbe_and_index _return_remapped_features",
    "zch collection": "_managed_collision_modules",
    "mch": """_output_global_offset _input_hash_func _eviction_policy _eviction_interval
        _current_iter _current_iter_tensor _output_segments_tensor _enable_per_feature_lookups _evicted
        _mch_sorted_raw_ids _mch_remapped_ids_mapping _mch_metadata _history_accumulator
        _history_metadata _input_history_buffer_size _current_history_buffer_offset _last_eviction_iter
        _init_history_buffers""",
    "policy": "_decay_exponent _threshold_filtering_func",
    "hash zch": "_no_bag _hash_zch_identities _hash_zch_bucket _enable_per_feature_lookups",
    "hash zch logger": "_scalar_logger_steps",
}
# Dictionary keys. `check_a_batch_key_splits_a_tbe` covers the first, and every checkpoint test reads the second.
NOT_ATTRIBUTES = {"_batch_key", "_save_param_groups"}
ROW_WISE = dict.fromkeys("ab", place.row_wise())


def test_private_names_stay_in_their_homes():
    assert {(use.file, use.name) for use in all_uses() if use.file not in HOMES} == set()


def test_each_private_name_has_a_contract_and_each_contract_a_use():
    assert {use.name for use in all_uses()} == {*" ".join(CONTRACTS.values()).split(), *NOT_ATTRIBUTES}


def is_silent(use):
    """Whether the code would still run if the name were gone."""
    around = list(ast.walk(use.function)) if use.function else []
    calls = [(ast.unparse(node.func), node) for node in around if isinstance(node, ast.Call)]
    match use.node:
        case ast.FunctionDef(decorator_list=decorators):
            return not any(ast.unparse(each).startswith("overrides(") for each in decorators)
        case ast.Attribute(ctx=ast.Store()):
            reads = (node for node in around if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load))
            return use.name not in {node.attr for node in reads}
    lenient = (call for name, call in calls if name == "hasattr" or (name == "getattr" and len(call.args) == 3))
    return any(use.node is call.args[1] for call in lenient)


def test_no_private_name_is_used_in_a_way_that_outlives_it():
    assert {(use.file, use.name) for use in all_uses() if is_silent(use)} <= {
        ("kernels/private.py", "_in_backward_optimizers"),  # The next line there checks its effect.
        ("kernels/timing/lookups.py", "_optimizer_kwargs"),  # Most parameters have none. CONTRACTS guards it.
        # TorchRec's code reads these, and CONTRACTS guards them.
        ("sharders/runtime/pooled.py", "_embedding_bag_configs"),
        ("sharders/zch/modules.py", "_table_to_tbe_and_index"),
        ("sharders/runtime/collection.py", "_env"),
        ("sharders/runtime/collection.py", "_table_name_to_config"),
    }


def test_the_search_finds_each_kind_of_use():
    source = """
from torch._a import b
class ShardedCollection:
    def _apply(self, other):
        self._own, self._optim = other._read, getattr(other, "_optional", None)
        overwrite(other, _checked=1)
"""
    found = {use.name: is_silent(use) for use in uses_in("", source, {"ShardedCollection": ShardedCollection})}
    silent, loud = ("_apply", "_optim", "_optional"), ("_a", "_read", "_checked")
    assert found == dict.fromkeys(silent, True) | dict.fromkeys(loud, False)


def stock_objects():
    batch, sharder = random_batch("dcba", 20, seed=0), EmbeddingBagCollectionSharder()
    model = shard(collection({"a": 20, "b": 20}), ROW_WISE, [sharder])
    bags, output = model.module.sparse, model(batch)
    output.wait()
    sequences = shard(collection({"a": 20, "b": 20}, sequence=True), ROW_WISE, [EmbeddingCollectionSharder()])
    sequences(batch).wait()
    towers = EmbeddingTowerCollection([EmbeddingTower(collection({"a": 20}), torch.nn.Linear(1, 1))])
    unsharded = zch({"a": 20, "b": 20}, policy=DistanceLFU_EvictionPolicy, device=CPU)
    unsharded(batch.permute([3, 2]))
    mch = unsharded._managed_collision_collection._managed_collision_modules["a"]
    weighted = EmbeddingBagCollection([EmbeddingBagConfig(8, 4, "a", feature_names=["a"])], is_weighted=True)
    positions = PositionWeightedModuleCollection({"a": 1})
    weight = torch.nn.Parameter(torch.ones(1))
    _apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": 1})
    found = {name: importlib.import_module(name) for name in CONTRACTS if name.startswith("torch")}
    processed = FeatureProcessedEmbeddingBagCollection(weighted, positions)
    processed_model = shard(processed, {"a": place.table_wise(rank=0)}, place.get_default_sharders())
    return found | {
        "parameter with an optimizer": weight,
        "sharded tensor": bags.state_dict()["embedding_bags.b.weight"],
        "input with buckets": RwSparseFeaturesDist(dist.group.WORLD, 1, [8], feature_total_num_buckets=[2]),
        "batch": batch,
        "model": model,
        "bags": bags,
        "sequences": sequences.module.sparse,
        "pooled output": output,
        "kernel": bags._lookups[0]._emb_modules[0],
        "delta tracker": ModelDeltaTrackerTrec(model),
        "optimizer wrapper": OptimizerWrapper(model.fused_optimizer),
        "warmup optimizer": WarmupOptimizer(model.fused_optimizer, []),
        "tbe optimizer": bags.fused_optimizer.optimizers[0][1],
        "tbe": tbes(model)[0],
        "sharder": sharder,
        "sharded processed collection": processed_model.module.sparse,
        "processed collection": processed,
        "towers sharder": EmbeddingTowerCollectionSharder(),
        # TorchRec's sharder cannot build this on CPU. Our subclass sets none of its private attributes.
        "towers": shard(towers, {"a": place.table_row_wise(0)}, default_sharders()).module.sparse,
        "sharded zch": shard(zch({"a": 20, "b": 20}, sequence=True), ROW_WISE, stock_sharders()).module.sparse,
        "zch collection": unsharded._managed_collision_collection,
        "mch": mch,
        "policy": mch._eviction_policy,
        "hash zch": HashZchManagedCollisionModule(8, CPU, total_num_buckets=2),
        "hash zch logger": ScalarLogger("a", 8, 1, 0, 2, 0, CPU, False),
    }


def check_the_stock_objects_have_the_names():
    found = stock_objects()
    names = [(owner, name) for owner, listed in CONTRACTS.items() for name in listed.split()]
    missing = [(owner, name) for owner, name in names if not hasattr(found[owner], name)]
    assert not missing, missing


def check_a_batch_key_splits_a_tbe():
    tables = collection({"a": 20, "b": 20})
    tables.embedding_bags["a"].weight._optimizer_classes = [torch.optim.SGD]
    tables.embedding_bags["b"].weight._optimizer_classes = [torch.optim.SGD]
    for keys in ("xx", "xy"):
        for table, key in zip(tables.embedding_bags.values(), keys):
            table.weight._optimizer_kwargs = [{"lr": 1, "_batch_key": key}]
        assert len(tbes(shard(tables, ROW_WISE, [EmbeddingBagCollectionSharder()]))) == len(set(keys))


def check_what_we_replace_is_still_called():
    objects = stock_objects()
    replaced = {"pooled output": "_wait_impl", "tbe": "_prefetch", "mch": "validate_state"}
    with ExitStack() as stack:
        spies = {}
        for owner, name in replaced.items():
            owner_type = type(objects[owner])
            patch = mock.patch.object(owner_type, name, side_effect=getattr(owner_type, name), autospec=True)
            spies[name] = stack.enter_context(patch)
        stock_objects()
        objects["mch"].load_state_dict(objects["mch"].state_dict())
    assert [name for name, spy in spies.items() if not spy.called] == []


def run_checks():
    checks = [name for name in globals() if name.startswith("check_")]
    for name in checks:
        globals()[name]()
        dist.barrier()
    return len(checks)


def test_torchrec_keeps_its_side():
    assert run_ranks(run_checks) == [3, 3]
