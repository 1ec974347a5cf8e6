"""Estimates the cost of each tower configuration, and the memory that remains for the tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..common.errors import InfeasiblePlanError
from ..common.formatting import format_bytes
from ..inputs.cluster import Cluster
from .budget import DensePlan, estimate_dense_plan
from .config import REMAT_PRESETS, DenseConfig, DenseError, RematConfig
from .footprint import Footprint
from .granularity import ModuleNode
from .machine import DeviceRates
from .setup import TowerSetup, resolve_setup
from .towers import Tower

# From the least recomputation to the most. Freeing a little HBM often saves most of the cache misses.
_NO_REMAT, _CHECKPOINT, *_SCANNED = REMAT_PRESETS.values()
_MODES = [_NO_REMAT, *(_CHECKPOINT | {"checkpoint_every": every} for every in (8, 4, 2, 1)), *_SCANNED]


@dataclass(frozen=True)
class TowerAlternative:
    """One tower configuration. `tables_ms` is None if the tables do not fit beside it."""

    dense: DensePlan
    tables_ms: float | None = None
    contention_ms: float = 0.0

    @property
    def step_ms(self) -> float | None:
        return None if self.tables_ms is None else self.dense.step_ms + self.tables_ms + self.contention_ms


@dataclass(frozen=True)
class TowerChoice:
    chosen: TowerAlternative
    alternatives: tuple[TowerAlternative, ...]  # empty unless the planner was asked to choose
    tree: ModuleNode
    basis: str


class DenseCostEstimator:
    """Estimates one tower's cost on one cluster under any options, tracing it once per remat mode."""

    def __init__(self, tower: Tower, cluster: Cluster, batch_size: int, path: str | None = None) -> None:
        self.tower = tower
        self.batch_size = batch_size
        self.path = path
        self.machine = DeviceRates(cluster, tower.config)
        self._footprints: dict[RematConfig, Footprint] = {}

    def __call__(self, config: DenseConfig) -> DensePlan:
        setup = resolve_setup(config, self.tower.tree, self.machine.world_size, self.batch_size)
        return estimate_dense_plan(setup, self.tower.tree, self._get_footprint(setup), self.machine, self.path)

    def _get_footprint(self, setup: TowerSetup) -> Footprint:
        remat = setup.config.remat
        recomputed = set(setup.checkpointed)
        if remat.checkpoint_every > 1 and recomputed <= set(setup.layers):
            # Each layer is as in one of two other traces. An edge that both neighbours keep may count twice.
            without_remat, full = (
                self._get_footprint(
                    replace(setup, config=setup.config.model_copy(update={"remat": mode}), checkpointed=names)
                )
                for mode, names in ((RematConfig.parse(_NO_REMAT), ()), (RematConfig.parse(_CHECKPOINT), setup.layers))
            )
            sources = [full if name in recomputed else without_remat for name in ("", *setup.layers, "")]
            return replace(
                without_remat, segments=tuple(source.segments[index] for index, source in enumerate(sources))
            )
        if remat not in self._footprints:
            self._footprints[remat] = self.tower.compute_footprint(setup, self.machine.device)
        return self._footprints[remat]

    def iter_variants(self, config: DenseConfig) -> Iterator[DensePlan]:
        """Each supported remat mode, with the granularity thresholds that are Pareto-optimal in time and memory."""
        tree = self.tower.tree
        layers = len(self(config).setup.layers)
        granularities = sorted({node.granularity for node in tree.walk() if node.granularity})
        candidate_thresholds = [
            config.module_granularity_threshold,
            *([0, *granularities] if config.sharding.strategy == "fsdp" else []),
        ]
        thresholds = {tuple(tree.find_coalesced(threshold)): threshold for threshold in reversed(candidate_thresholds)}
        for remat in dict.fromkeys([config.remat, *map(RematConfig.parse, _MODES)]):
            if remat != config.remat and remat.checkpoint_every > max(layers, 1):
                continue
            changes = [{"remat": remat, "module_granularity_threshold": value} for value in sorted(thresholds.values())]
            try:
                plans = [self(config.model_copy(update=change)) for change in changes]
            except DenseError:
                continue
            min_hbm = np.inf
            for plan in sorted(plans, key=lambda plan: (plan.step_ms, plan.hbm)):
                if plan.hbm < min_hbm:
                    min_hbm = plan.hbm
                    yield plan


def subtract_tower_memory(cluster: Cluster, dense: DensePlan) -> Cluster:
    """The cluster with each rank's share of the tower taken out of its budgets."""
    budgets = [dense.get_budget(rank) for rank in range(cluster.world_size)]
    device, host = np.array([(budget.hbm, budget.host) for budget in budgets], float).T
    if cluster.device == "cpu":
        device, host = np.zeros_like(device), device + host
    remaining_hbm = np.array(cluster.hbm_budget) - device
    if remaining_hbm.min() < 0:
        rank = int(remaining_hbm.argmin())
        raise InfeasiblePlanError(
            f"The dense tower needs {format_bytes(device[rank])} of HBM on rank {rank}, "
            f"{format_bytes(budgets[rank].activations)} of it for activations, and the rank has "
            f"{format_bytes(cluster.hbm_budget[rank])}.",
            proved=True,
        )
    hosts = (np.array(cluster.host_budget) - host).reshape(-1, cluster.local_world_size)
    if (shortfall := -hosts.sum(1)).max() > 0:
        raise InfeasiblePlanError(
            f"The dense tower needs {format_bytes(host.reshape(hosts.shape)[shortfall.argmax()].sum())} of memory on "
            "host "
            f"{shortfall.argmax()}, which is {format_bytes(shortfall.max())} more than it has.",
            proved=True,
        )
    # The ranks of a host share its memory.
    hosts = np.where(hosts.min(1, keepdims=True) < 0, hosts.mean(1, keepdims=True), hosts)
    return replace(cluster, hbm_budget=tuple(map(int, remaining_hbm)), host_budget=tuple(map(int, hosts.flat)))
