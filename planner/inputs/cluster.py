"""The ranks that tables are placed on, and the memory that each has for them."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..common.errors import InfeasiblePlanError, InvalidInputError, require_number
from ..common.formatting import format_bytes
from .hardware import Hardware

MAX_RANKS = 16_384
# Of HBM, for activations, NCCL's buffers and the allocator's slack, as in TorchRec.
DEFAULT_RESERVED_SHARE = 0.15
HOST_RESERVED_SHARE = 0.05  # for the operating system, the processes themselves, and small buffers
# Weights, gradients, their all-reduce buckets and optimizer state: the multiplier of TorchRec's default reservation.
_DENSE_COPIES = 6

RESOURCES = ("HBM", "host memory", "SSD")
HBM, HOST, SSD = range(3)


@dataclass(frozen=True)
class Cluster:
    """Budgets are bytes left for tables, one entry per rank. A host's ranks pool their `host_budget`."""

    hardware: Hardware
    local_world_size: int
    hbm_budget: tuple[int, ...]
    host_budget: tuple[int, ...]
    ssd_budget: tuple[int, ...]
    pod_size: int = 1  # hosts joined by the fast interconnect
    # Facts about the running job, which plan files do not store:
    host_reserve: int = field(default=0, compare=False)  # kept free on each rank by default, beside `host_budget`
    unsharded_bytes: tuple[int, int] = field(default=(0, 0), compare=False)  # of tables on each rank, in HBM and host

    @classmethod
    def create_uniform(
        cls, hardware: Hardware, world_size: int, local_world_size: int, hbm_budget: int, host_budget: int
    ) -> "Cluster":
        require_number("world_size", world_size, 1, MAX_RANKS, integer=True)
        budgets = ((budget,) * world_size for budget in (hbm_budget, host_budget, 0))
        return cls(hardware, local_world_size, *budgets)  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        require_number("world_size", self.world_size, 1, MAX_RANKS, integer=True)
        require_number("local_world_size", self.local_world_size, 1, integer=True)
        require_number("pod_size", self.pod_size, 1, integer=True)
        if self.world_size % self.pod_ranks:
            pods = f" x pod_size {self.pod_size}" if self.pod_size > 1 else ""
            raise InvalidInputError(
                f"world_size {self.world_size} is not a multiple of local_world_size {self.local_world_size}{pods}"
            )
        for resource, budgets in zip(RESOURCES, (self.hbm_budget, self.host_budget, self.ssd_budget)):
            for budget in dict.fromkeys(budgets):
                require_number(f"A rank's {resource} in bytes", budget, 0)

    @property
    def world_size(self) -> int:
        return len(self.hbm_budget)

    @property
    def pod_ranks(self) -> int:
        """The ranks of one fast domain, which table-row-wise shards span."""
        return self.local_world_size * self.pod_size

    @property
    def device(self) -> str:
        return self.hardware.device

    def get_budgets(self, pool_host_memory: bool = True) -> tuple[np.ndarray, ...]:
        """Per resource, the bytes in each of its pools. Pools divide the ranks evenly and in order."""
        hbm, host, ssd = (
            np.floor(np.array(rank_budgets, float))
            for rank_budgets in (self.hbm_budget, self.host_budget, self.ssd_budget)
        )
        return hbm, host.reshape(-1, self.local_world_size if pool_host_memory else 1).sum(1), ssd

    def get_capacities(self) -> tuple[np.ndarray, ...]:
        """The budgets with the host's reserve, which a stored plan may use: it may be older than the reserve."""
        hbm, host, ssd = self.get_budgets()
        return hbm, host + self.host_reserve * self.local_world_size, ssd


def apply_host_reserve(remaining: Cluster, total_cluster: Cluster) -> Cluster:
    """`left` is `whole` less some reservation. At least the host's default reserve comes off its memory."""
    max_budgets = (int(total * (1 - HOST_RESERVED_SHARE)) for total in total_cluster.host_budget)
    budgets = tuple(map(min, remaining.host_budget, max_budgets))
    reserve = max(before - after for before, after in zip(remaining.host_budget, budgets))
    return replace(remaining, host_budget=budgets, host_reserve=reserve)


def get_default_reserved_share(device: str, tower_headroom: float | None) -> float:
    """A planned tower's memory is counted, so beside one only its headroom is set aside."""
    return 0.0 if device == "cpu" else DEFAULT_RESERVED_SHARE if tower_headroom is None else tower_headroom


def reserve_memory(cluster: Cluster, share: float, dense_parameter_bytes: int) -> tuple[Cluster, str]:
    """The cluster less a share of its devices' memory and room to train dense parameters; and the same in words."""
    dense = _DENSE_COPIES * dense_parameter_bytes
    on_cpu = cluster.device == "cpu"
    name, memory = ("host_budget", "host memory") if on_cpu else ("hbm_budget", "HBM")
    shrunk = tuple(int(total * (1 - share)) for total in getattr(cluster, name))
    remaining = apply_host_reserve(replace(cluster, **{name: shrunk}), cluster)  # type: ignore[arg-type]
    budgets = tuple(size - dense for size in getattr(remaining, name))
    if min(budgets) < 0:
        raise InfeasiblePlanError(
            f"The parameters outside the sharded collections need {format_bytes(dense)} per rank with their gradients "
            "and "
            f"optimizer state, which is {format_bytes(-min(budgets))} more than a rank has. If they are sharded too, "
            "pass a storage_reservation.",
            proved=True,
        )
    shares = {memory: share, "host memory": max(share if on_cpu else 0, HOST_RESERVED_SHARE)}
    parts = [f"{part:.0%} of {memory_name}" for memory_name, part in shares.items() if part]
    if dense:
        parts.append(f"{format_bytes(dense)} for dense parameters")
    return replace(remaining, **{name: budgets}), " and ".join(parts)  # type: ignore[arg-type]
