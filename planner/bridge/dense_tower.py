"""The tower's place in a TorchRec model, and its budget as a `StorageReservation`."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import nn
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.types import StorageReservation

from ..dense.budget import DensePlan
from ..dense.config import DenseError
from ..dense.estimator import DenseCostEstimator, subtract_tower_memory
from ..dense.granularity import is_within_module
from ..dense.towers import DenseTower, StatedTower
from .errors import as_planner_errors
from .model import iter_sharded_modules
from .topology import read_topology, reserve_storage


def find_tower_path(tower: DenseTower | StatedTower, model: nn.Module, sharders: Sequence[Any]) -> str | None:
    """None for a tower that is known only by its figures."""
    if isinstance(tower, StatedTower):
        return None
    kind = type(tower.module).__name__
    for path, *_ in iter_sharded_modules(tower.module, sharders):
        raise DenseError(f"the dense tower must take looked-up embeddings, and {kind} holds the tables {path!r}")
    for path, module in model.named_modules():
        if module is tower.module:
            inside = set(module.parameters())
            for name, parameter in model.named_parameters(remove_duplicate=False):
                if parameter in inside and not is_within_module(name, path):
                    raise DenseError(f"{name} is also a parameter of the tower {path!r}: move that use into it")
            return path
    raise DenseError(f"the dense tower, a {kind}, is not a submodule of the {type(model).__name__} being planned")


class DenseReservation(StorageReservation):
    """Reserves what the tower needs on each rank, for any planner that takes a `storage_reservation`."""

    def __init__(self, tower: DenseTower | StatedTower) -> None:
        if tower.config.choose:
            raise DenseError("choose=True plans the tower with the tables, so it needs Planner(dense=tower)")
        self.tower = tower
        self._remaining: Topology | None = None

    def plan(self, topology: Topology, batch_size: int, module: nn.Module, sharders: Sequence[Any] = ()) -> DensePlan:
        """What `shard_tower` takes. It is the same on every rank."""
        with as_planner_errors():
            path = find_tower_path(self.tower, module, sharders)
            return DenseCostEstimator(self.tower, read_topology(topology), batch_size, path)(self.tower.config)

    def reserve(
        self, topology: Topology, batch_size: int, module: nn.Module, sharders: Sequence[Any], constraints: Any = None
    ) -> Topology:
        with as_planner_errors():
            cluster, _ = reserve_storage(topology, None, None, batch_size, module, sharders, {}, self.tower)
            cluster = subtract_tower_memory(cluster, self.plan(topology, batch_size, module, sharders))
        self._remaining = copy.deepcopy(topology)
        for device, hbm, host in zip(self._remaining.devices, cluster.hbm_budget, cluster.host_budget):
            device.storage.hbm = hbm
            device.storage.ddr = host
        return copy.deepcopy(self._remaining)

    @property
    def last_reserved_topology(self) -> Topology | None:
        return copy.deepcopy(self._remaining)
