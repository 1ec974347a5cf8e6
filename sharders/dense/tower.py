"""Applies remat, tensor parallelism, FSDP and pipelining to a tower, in place."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper, DistributedModelParallel

from ...kernels.dense import remat
from ...kernels.private import is_data_parallel, set_data_parallel_wrapper
from ...planner.dense import DenseError, DensePlan
from .pipeline import PipelineRunner, PipelineStage

_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "column": ColwiseParallel,
    "row": RowwiseParallel,
    "gathered": lambda: ColwiseParallel(output_layouts=Replicate()),
}


def shard_tower(model: DistributedModelParallel, plan: DensePlan) -> None:
    """Run the model's tower as planned, and replicate its other dense parameters as TorchRec would.

    Call it on every rank, on a model built with `init_data_parallel=False`, before making the dense optimizer.
    The training loop stays as it was, and parameters keep their names.
    """
    setup = plan.setup
    config = plan.setup.config
    if plan.path is None:
        raise DenseError("this plan comes from a tower's stated figures; to run one, plan it as a DenseTower")
    if is_data_parallel(model):
        raise DenseError("the model is already data-parallel: pass init_data_parallel=False, and shard the tower once")
    if dist.get_world_size() != setup.world_size:
        raise DenseError(f"the tower was planned for {setup.world_size} ranks, and there are {dist.get_world_size()}")
    tower = model.module.get_submodule(plan.path)
    if config.scheduled or config.sharding.strategy == "fsdp":
        _distribute(tower, plan, model.device)
        prefix = f"{plan.path}." if plan.path else ""
        ignored_names = [prefix + name for name, _ in _list_named_tensors(tower)]
        set_data_parallel_wrapper(model, DefaultDataParallelWrapper(params_to_ignore=ignored_names))
    else:
        _rematerialize(tower, plan, model.device)
    model.init_data_parallel()


def _list_named_tensors(tower: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*tower.named_parameters(remove_duplicate=False), *tower.named_buffers(remove_duplicate=False)]


def _rematerialize(tower: nn.Module, plan: DensePlan, device: torch.device) -> None:
    setup = plan.setup
    options = plan.setup.config.remat
    remat.apply_remat(
        tower, setup.layers, setup.checkpointed, options.scanned, options.offload_tensors, remat.HostLink(device)
    )


def _distribute(tower: nn.Module, plan: DensePlan, device: torch.device) -> None:
    setup = plan.setup
    config = plan.setup.config
    shape = (config.pipeline_stages, setup.data_parallel, config.sharding.tensor_parallel)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("stage", "data", "tensor"))
    stage = PipelineStage(tower, setup, plan.inputs, mesh.get_local_rank("stage")) if config.scheduled else None
    _keep_stage_state(tower, stage, device)
    _rematerialize(tower, plan, device)
    for name, style in plan.split_linears.items():
        linear = tower.get_submodule(name)
        if linear.weight is not None:
            parallelize_module(linear, mesh["tensor"], _STYLES[style]())
    if config.sharding.strategy == "fsdp":
        _apply_fsdp(tower, stage or tower, plan, mesh["data"])
    if stage:
        tower.forward = PipelineRunner(stage, setup, mesh, device)


@torch.no_grad()
def _keep_stage_state(tower: nn.Module, stage: PipelineStage | None, device: torch.device) -> None:
    """Broadcast rank 0's values one tensor at a time, and drop the tensors of other stages."""
    names = [name for name, _ in _list_named_tensors(tower)]
    local_names = stage.select_local_names(names) if stage else set(names)
    for name in names:
        path, _, key = name.rpartition(".")
        owner = tower.get_submodule(path)
        tensor = getattr(owner, key)
        if tensor is None:
            continue
        if tensor.is_meta:
            raise DenseError(f"{name} is on the meta device: leave init_parameters=True, or build the tower on the CPU")
        tensor.data = tensor.data.to(device).contiguous()
        dist.broadcast(tensor.data, src=0)
        if name not in local_names:
            setattr(owner, key, None)


def _apply_fsdp(tower: nn.Module, root: nn.Module, plan: DensePlan, mesh: DeviceMesh) -> None:
    for name in plan.units:
        unit = tower.get_submodule(name)
        if name and next(unit.parameters(), None) is not None:
            fully_shard(unit, mesh=mesh)
    fully_shard(root, mesh=mesh)
