"""TorchRec's 2D parallelism (`DMPCollection`): groups of ranks each shard all tables, and average them now and then."""

from dataclasses import dataclass, replace

from ..common.errors import InvalidInputError, require_number
from ..common.formatting import format_count
from .cluster import Cluster
from .tables import Table
from .tbe import OPTIMIZERS


@dataclass(frozen=True)
class ShardingGroups:
    size: int  # DMPCollection's sharding_group_size
    sync_interval: int = 1  # steps between calls of its sync()
    use_inter_host_allreduce: bool = False  # a group is consecutive ranks; otherwise a shard's replicas are

    def __post_init__(self) -> None:
        require_number("The sharding group's size", self.size, 1, integer=True)
        require_number("sync_interval", self.sync_interval, 1, integer=True)


@dataclass(frozen=True)
class Replicas:
    groups: ShardingGroups
    job: Cluster  # all ranks

    def __post_init__(self) -> None:
        if self.job.world_size % self.groups.size:
            raise InvalidInputError(
                f"Sharding groups of {self.groups.size} ranks do not divide {self.job.world_size} ranks"
            )
        run = self.groups.size if self.groups.use_inter_host_allreduce else self.count
        if any(run % ranks and ranks % run for ranks in (self.job.local_world_size, self.job.pod_ranks)):
            raise InvalidInputError(
                f"Sharding groups of {self.groups.size} ranks would be spread unevenly over the hosts"
            )

    @property
    def count(self) -> int:
        return self.job.world_size // self.groups.size

    def get_replica_ranks(self, rank: int) -> range:
        """The job's ranks that hold what this rank of the plan does."""
        if self.groups.use_inter_host_allreduce:
            return range(rank, self.job.world_size, self.groups.size)
        return range(rank * self.count, (rank + 1) * self.count)

    def create_group_cluster(self) -> Cluster:
        """What one group has. The plan is for this cluster."""
        job = self.job
        size = self.groups.size

        def get_min_budgets(budgets: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(
                min(budgets[replica_rank] for replica_rank in self.get_replica_ranks(rank)) for rank in range(size)
            )

        local, pod = (
            min(ranks, size) if self.groups.use_inter_host_allreduce else max(ranks // self.count, 1)
            for ranks in (job.local_world_size, job.pod_ranks)
        )
        budgets = map(get_min_budgets, (job.hbm_budget, job.host_budget, job.ssd_budget))
        return Cluster(job.hardware, local, *budgets, pod // local)  # type: ignore[arg-type, call-arg]

    def format_assumption(self) -> str:
        return (
            f"For DMPCollection(sharding_group_size={self.groups.size}, "
            f"node_group_size={self.create_group_cluster().pod_ranks}): "
            f"each of {format_count(self.count, 'group')} holds the plan below. They average their tables every "
            f"{format_count(self.groups.sync_interval, 'step')}, which changes what is learned."
        )


def restrict_for_replication(table: Table) -> Table:
    """Without what `DMPCollection.sync` cannot average."""
    optimizer = OPTIMIZERS.get(table.settings.optimizer, OPTIMIZERS["none"])
    if table.zch or table.inference:
        raise InvalidInputError(f"Table {table.name!r}: sharding groups take no ZCH table and no table for inference")
    if optimizer.first_moment and "adagrad" not in table.settings.optimizer:
        raise InvalidInputError(
            f"Table {table.name!r}: DMPCollection averages SGD and Adagrad, not {table.settings.optimizer}"
        )
    reasons = {
        "row_exchange": "it has not run under DMPCollection",
        "adaptive_cache": "DMPCollection would average the replicas without the rows in adaptive_cache",
    }
    return replace(table, support=table.support.exclude_types(reasons))
