"""What sharing one pass over all of a rank's tables must preserve, on two ranks."""

import sys
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import row_wise, table_wise
from torchrec.modules import mc_modules

from shardwright.kernels.tbe import stacked
from shardwright.kernels.zch.slots import EMPTY, get_columns
from shardwright.planner import Planner
from shardwright.sharders import ZchEmbeddingBagCollectionSharder, default_sharders
from support.models import CPU, META, ROW_EXCHANGE, Model, by_key, plan_for, random_batch, shard, train, zch
from support.ranks import run_ranks
from tests.sharders.zch.collections_helpers import concatenate_batches, get_slot_modules, init_constant
from tests.sharders.zch.planned_helpers import POLICIES, OwnPolicy

ZCH_PACKAGES = "shardwright.kernels.zch", "shardwright.sharders.zch"


def get_tables(model):
    return model.module.sparse._managed_collision_collection


def check_unequal_tables_equal_the_unsharded_modules():
    """Policies, intervals, sizes and hash functions all differ. Tables "b" and "d" share a feature."""
    sizes, features = {"a": 9, "b": 30, "c": 14, "d": 21, "e": 12}, {"b": ["x", "b"], "d": ["x"]}
    policies, intervals = [*reversed(POLICIES), OwnPolicy, POLICIES[0]], [3, 1, 2, 2, 4]

    def build_collection(device):
        sparse = zch(sizes, device=device, features=features, init_fn=init_constant)
        for index, (name, size) in enumerate(sizes.items()):
            sparse._managed_collision_collection._managed_collision_modules[name] = (
                mc_modules.MCHManagedCollisionModule(
                    size, device, policies[index](), intervals[index], 50 + index, lambda ids, size: ids % size
                )
            )
        return sparse

    model = shard(build_collection(META), dict.fromkeys(sizes, table_wise(rank=1)), default_sharders())
    references = build_collection(CPU)._managed_collision_collection._managed_collision_modules
    for reference in references.values():
        reference._init_history_buffers(random_batch("a", 1, 0, samples=100).to_dict())
    for step in range(9):
        batches = [random_batch("edcbxa", 200, 2 * step + rank) for rank in range(2)]
        output, remapped = model(batches[dist.get_rank()])
        by_key(output)
        for name, reference in references.items():
            keys = features.get(name, [name])
            reference({key: concatenate_batches(batches)[key] for key in keys})
            local_ids = reference.preprocess({key: batches[dist.get_rank()][key] for key in keys})
            for key, expected in reference.remap(local_ids).items():
                assert torch.equal(remapped.wait()[f"x@{name}" if key == "x" else key].values(), expected.values())
            if dist.get_rank() == 1:
                torch.testing.assert_close(get_columns(get_slot_modules(model)[name]), get_columns(reference))


def check_eviction_hooks_report_every_change_of_owner():
    placements = {"a": row_wise(), "b": ROW_EXCHANGE, "c": table_wise(rank=0)}
    model = shard(zch(dict.fromkeys(placements, 20), policy=POLICIES[1], interval=2), placements, default_sharders())
    shards = get_tables(model).shards
    ids_by_row = {name: torch.full((part.row_count,), EMPTY) for name, part in shards.items()}
    eviction_counts = Counter()

    def apply_eviction(name, rows, admitted_ids, evicted_ids):
        assert torch.equal(ids_by_row[name][rows], evicted_ids)
        ids_by_row[name][rows] = admitted_ids
        eviction_counts[name] += int((evicted_ids != EMPTY).sum())

    get_tables(model).eviction_hooks.append(apply_eviction)
    for step in range(6):
        train(model, random_batch(placements, 500, 2 * step + dist.get_rank()))
    for name, part in shards.items():
        columns = get_columns(part.module)
        assert torch.equal(ids_by_row[name][columns["slots"] - part.first_row], columns["ids"])
        assert (eviction_counts[name] > 0) == (part.row_count > 0)


def count_zch_calls(table_count):
    """Return the Python and C calls that code in a `zch` package makes in two eviction intervals."""
    names = [f"t{index}" for index in range(table_count)]
    placements = {
        name: (row_wise(), ROW_EXCHANGE, table_wise(index % 2))[index % 3] for index, name in enumerate(names)
    }
    sparse = zch(dict.fromkeys(names, 12), policy=POLICIES[2], interval=3)
    sparse._return_remapped_features = False
    model, call_counts = shard(sparse, placements, default_sharders()), Counter()
    batches = [random_batch(names, 10**6, 2 * step + dist.get_rank(), samples=30) for step in range(9)]

    def count_call(frame, event, _):
        caller = frame.f_back if event == "call" else frame
        call_counts[event] += caller is not None and caller.f_globals.get("__name__", "").startswith(ZCH_PACKAGES)

    for step, batch in enumerate(batches):
        sys.setprofile(count_call if step >= 3 else None)
        train(model, batch)
    sys.setprofile(None)
    return call_counts["call"] + call_counts["c_call"]


def check_the_number_of_calls_does_not_depend_on_the_number_of_tables():
    assert 0 < count_zch_calls(6) == count_zch_calls(60)


def check_fused_params_reach_the_tbe():
    fused_params = {"cache_load_factor": 0.37, "learning_rate": 0.125, "weight_decay": 0.5}
    for sharders in (default_sharders(fused_params), [ZchEmbeddingBagCollectionSharder(fused_params)]):
        sparse = zch({"a": 100, "b": 100})
        plan = plan_for(sparse, {"a": row_wise(), "b": ROW_EXCHANGE}, sharders, 2)
        for entry in plan.plan["sparse"].values():
            entry.compute_kernel = "fused_uvm_caching"
        with mock.patch.object(stacked, "build_tbe", wraps=stacked.build_tbe) as build_tbe:
            DistributedModelParallel(Model(sparse), None, CPU, plan, sharders)
        ((config, *_), _) = build_tbe.call_args
        assert {name: config.fused_params[name] for name in fused_params} == pytest.approx(fused_params)


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


def run_checks():
    warnings.simplefilter("ignore")
    for name in CHECKS:
        globals()[name]()
    return CHECKS


def test_batching_on_two_ranks():
    assert run_ranks(run_checks) == [CHECKS] * 2


def test_the_sharders_cache_load_factor_reaches_the_report():
    constraints = {"a": ParameterConstraints(compute_kernels=["fused_uvm_caching"])}
    planner = Planner(Topology(2, "cuda"), 512, constraints=constraints, quiet=True)
    planner.plan(Model(zch({"a": 10**6})), default_sharders({"cache_load_factor": 0.37}))
    assert planner.report.as_dict()["cached_tables"][0]["load_factor"] == pytest.approx(0.37)
