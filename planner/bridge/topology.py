"""Reads a TorchRec `Topology`, and sets aside memory for everything but tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.comm import get_local_size, get_topology_domain_multiple
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.types import StorageReservation

from ..common.formatting import format_bytes
from ..dense.towers import DenseTower, StatedTower
from ..inputs.cluster import Cluster, apply_host_reserve, get_default_reserved_share, reserve_memory
from ..inputs.hardware import BYTES_PER_MS, PRESETS, Hardware, find_gpu_preset
from .host_memory import read_host_memory_bytes
from .model import iter_sharded_modules

_NOTABLE_BYTES = 64 * 2**20  # of unsharded tables; less than this is left to the reserve


def detect_local_topology() -> Topology:
    """The job that this process is part of, with the memory that this machine really has."""
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    local = get_local_size(world_size)
    on_gpu = torch.cuda.is_available()
    return Topology(
        world_size=world_size,
        local_world_size=local,
        pod_size=get_topology_domain_multiple(),
        compute_device="cuda" if on_gpu else "cpu",
        hbm_cap=torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory if on_gpu else None,
        ddr_cap=read_host_memory_bytes() // local,
        created_by_factory=True,  # which only silences a warning
    )


def _read_speeds(topology: Topology) -> dict[str, float]:
    return {
        "memory_bandwidth": (topology.ddr_mem_bw if topology.compute_device == "cpu" else topology.hbm_mem_bw)
        / BYTES_PER_MS,
        "host_link_bandwidth": topology.hbm_to_ddr_mem_bw / BYTES_PER_MS,
        "intra_host_bandwidth": topology.intra_host_bw / BYTES_PER_MS,
        "inter_host_bandwidth": topology.inter_host_bw / BYTES_PER_MS,
        "backward_multiplier": topology.bwd_compute_multiplier,
        "weighted_backward_multiplier": topology.weighted_feature_bwd_compute_multiplier,
    }


def find_local_preset() -> Hardware | None:
    """The preset nearest to this process's GPU, by name and then by memory. None without a GPU."""
    if not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return find_gpu_preset(gpu.name, gpu.total_memory)


def _read_hardware(topology: Topology, hbm_bytes: int) -> Hardware:
    """The local device's preset, with each speed that the user changed from TorchRec's default."""
    device = topology.compute_device
    speeds: dict[str, Any] = _read_speeds(topology)
    preset = PRESETS["cpu"] if device == "cpu" else find_local_preset()
    if preset is None:
        return replace(PRESETS["a100-80"], name=device, device=device, hbm_bytes=hbm_bytes, **speeds)
    defaults = _read_speeds(Topology(1, device, created_by_factory=True))
    speeds = {name: speed for name, speed in speeds.items() if speed != defaults[name]}
    if speeds.keys() & {"memory_bandwidth", "backward_multiplier"}:
        speeds["kernel_costs"] = {}
    return replace(preset, device=device, hbm_bytes=hbm_bytes, **speeds)


def read_topology(topology: Topology, hardware: Hardware | None = None) -> Cluster:
    """Memory always comes from the topology; speeds do unless `hardware` is given."""
    storage = [device.storage for device in topology.devices]
    hardware = hardware or _read_hardware(topology, max((device_storage.hbm for device_storage in storage), default=0))
    local = topology.local_world_size
    hbm, host, ssd = (
        tuple(getattr(device_storage, kind) for device_storage in storage) for kind in ("hbm", "ddr", "ssd")
    )
    return Cluster(hardware, local, hbm, host, ssd, topology.intra_group_size // local if local else 1)


def reserve_storage(
    topology: Topology,
    hardware: Hardware | None,
    reservation: StorageReservation | None,
    batch_size: int,
    module: nn.Module,
    sharders: Sequence[Any],
    constraints: Mapping[str, ParameterConstraints],
    tower: DenseTower | StatedTower | None = None,
) -> tuple[Cluster, str | None]:
    """The cluster with the budgets left for tables and any `tower`, and what was assumed to get them."""
    cluster = read_topology(topology, hardware)
    if reservation is not None:
        remaining = reservation.reserve(topology, batch_size, module, list(sharders), dict(constraints))
        cluster = apply_host_reserve(read_topology(remaining, hardware), cluster)
        notes = []
    else:
        share = get_default_reserved_share(cluster.device, tower.config.headroom if tower else None)
        cluster, reserved = reserve_memory(cluster, share, count_dense_parameter_bytes(module, sharders, tower))
        notes = [f"No storage_reservation: each rank sets aside {reserved}."]
    unsharded = _count_unsharded_bytes(module, sharders)
    if sum(unsharded) >= _NOTABLE_BYTES:
        cluster = replace(cluster, unsharded_bytes=unsharded)
        notes.append(
            f"Every rank holds {format_bytes(sum(unsharded))} of whole tables until they are sharded. "
            'Build the tables on the "meta" device to save that.'
        )
    return cluster, " ".join(notes) or None


def _count_unsharded_bytes(module: nn.Module, sharders: Sequence[Any]) -> tuple[int, int]:
    """Of the tables that are already allocated: on a GPU, and on the host."""
    weights = {id(p): p for _, collection, _ in iter_sharded_modules(module, sharders) for p in collection.parameters()}
    return sum(p.nbytes for p in weights.values() if p.is_cuda), sum(p.nbytes for p in weights.values() if p.is_cpu)


def count_dense_parameter_bytes(
    module: nn.Module, sharders: Sequence[Any], tower: DenseTower | StatedTower | None
) -> int:
    """Of the parameters that neither a sharder nor the tower accounts for."""
    sharded = {id(p) for _, collection, _ in iter_sharded_modules(module, sharders) for p in collection.parameters()}
    sharded |= set(map(id, tower.iter_parameters(module) if tower else ()))
    return sum(p.nbytes for p in module.parameters() if id(p) not in sharded)
