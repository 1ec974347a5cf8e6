"""Private names of torch, TorchRec and FBGEMM. Each raises an error here if a new release drops it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from operator import attrgetter, methodcaller
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import ShardedTensor
from torchrec.optim.optimizers import in_backward_optimizer_filter

Method = TypeVar("Method", bound=Callable[..., Any])


def overwrite(owner: Any, **values: Any) -> None:
    """Plain assignment would create an attribute that its owner no longer reads."""
    for name, value in values.items():
        getattr(owner, name)
        setattr(owner, name, value)


def overrides(*bases: type) -> Callable[[Method], Method]:
    """Marks a protected method, which nothing would call if one of `bases` renamed its own."""

    def checked(method: Method) -> Method:
        for base in bases:
            getattr(base, method.__name__)
        return method

    return checked


# torch
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_
disable_torch_function = torch._C._disabled_torch_function_impl
keep_gpu_busy = torch.cuda._sleep  # for so many clock cycles
create_profiler_range = torch._C._profiler._RecordFunctionFast  # `record_function` with no Python calls
get_in_backward_optimizers = attrgetter("_in_backward_optimizers")
write_count = attrgetter("_version")
sharded_tensor = ShardedTensor._init_from_local_shards_and_global_metadata
# TorchRec's sharded modules
lookups_of = attrgetter("_lookups")
feature_processors = attrgetter("_feature_processors")
get_optimizer_tbe = attrgetter("_emb_module")
get_processed_collection = attrgetter("_embedding_bag_collection")
is_data_parallel = attrgetter("_ddp_wrapped")
# Managed-collision modules
ZCH_MODULES = "_managed_collision_modules"  # Also a part of checkpoints' keys.
zch_modules = attrgetter(ZCH_MODULES)
zch_modules_of_collection = attrgetter(f"_managed_collision_collection.{ZCH_MODULES}")
eviction_policy = attrgetter("_eviction_policy")
eviction_interval = attrgetter("_eviction_interval")
decay_exponent = attrgetter("_decay_exponent")
first_slot = attrgetter("_output_global_offset")
admission_filter = attrgetter("_eviction_policy._threshold_filtering_func")
input_hash_func = attrgetter("_input_hash_func")
running_step = attrgetter("_current_iter")  # -1 until the first batch reads `saved_step`.
saved_step = attrgetter("_current_iter_tensor")
shard_boundaries = attrgetter("_output_segments_tensor")
looks_up_by_feature = attrgetter("_enable_per_feature_lookups")
hash_zch_ids = attrgetter("_hash_zch_identities")
hash_zch_keeps_misses = attrgetter("_no_bag")
# What a module saves whole on every rank; the rest of its state has one entry for each slot.
ZCH_REPLICATED = ("_output_segments_tensor", "_current_iter_tensor", "_scalar_logger_steps", "_hash_zch_bucket")
# FBGEMM's TBE
create_cache_counters = methodcaller("_init_uvm_cache_stats")


def wrap_cache_fill(tbe: Any, wrap: Callable[[Any], Any]) -> None:
    tbe._prefetch = wrap(tbe._prefetch)


def with_tbe_label(fused_params: dict[str, Any], label: Any) -> dict[str, Any]:
    """TorchRec puts tables in one TBE only if their labels are equal."""
    return fused_params | {"_batch_key": (fused_params.get("_batch_key"), label)}


def set_in_backward_optimizer(weight: Tensor, optimizer: Any) -> None:
    """Marks `weight`, so that `in_backward_optimizer_filter` excludes it from the dense optimizer."""
    weight._in_backward_optimizers = [optimizer]  # type: ignore[attr-defined]
    if list(in_backward_optimizer_filter(iter([("weight", weight)]))):
        raise RuntimeError("This TorchRec release is not supported: it gives sharded tables to the dense optimizer.")


def patch_optimizer_arguments(weight: Tensor, arguments: dict[str, Any]) -> AbstractContextManager[Any]:
    """Temporarily replaces the arguments that `apply_optimizer_in_backward` attached to `weight`."""
    return mock.patch.object(weight, "_optimizer_kwargs", [arguments])


def set_data_parallel_wrapper(model: nn.Module, wrapper: Any) -> None:
    overwrite(model, _data_parallel_wrapper=wrapper)


def share_state(module: nn.Module, source: nn.Module) -> None:
    overwrite(module, _modules=source._modules, _parameters=source._parameters, _buffers=source._buffers)


def batch_with(batch: KeyedJaggedTensor, ids: Tensor, weights: Tensor | None, lengths: Tensor | None) -> Any:
    """A copy with bags of the same sizes, which keeps all that `batch` has computed about them."""
    changed = copy.copy(batch)
    overwrite(changed, _values=ids, _weights=weights, _lengths=lengths, _jt_dict=None)
    return changed


def discard_offsets(batch: KeyedJaggedTensor) -> None:
    overwrite(batch, _offsets=None)


def initializers_scaled_for(rows: int, dim: int) -> AbstractContextManager[Any]:
    return mock.patch.object(nn.init, _fan_function(), lambda _: (dim, rows))


@cache
def _fan_function() -> str:
    name = "_calculate_fan_in_and_fan_out"
    for init in (nn.init.xavier_uniform_, nn.init.xavier_normal_, nn.init.kaiming_uniform_, nn.init.kaiming_normal_):
        with mock.patch.object(nn.init, name, return_value=(1, 1)) as fans:
            init(torch.empty(1, 1, device="cpu"), generator=torch.Generator())
        if not fans.called:
            raise RuntimeError(f"This torch release is not supported: {init.__name__} does not call {name}.")
    return name
