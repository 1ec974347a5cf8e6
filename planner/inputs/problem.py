"""Everything that a plan is made from."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ..common.errors import InvalidInputError, require_known, require_number
from ..common.formatting import format_truncated_list
from .cluster import Cluster
from .replicas import Replicas, ShardingGroups, restrict_for_replication
from .tables import MAX_IDS, Table

MAX_TABLES = 200_000
DEFAULT_BATCH_SIZE = 512  # TorchRec's


def list_default_assumptions(has_batch_size: bool, without_pooling: Sequence[str]) -> list[str]:
    """For `Problem.assumptions`."""
    batch = [] if has_batch_size else [f"No batch_size: {DEFAULT_BATCH_SIZE} per rank."]
    return batch + (
        [f"Pooling factor 1, the default, for {format_truncated_list(without_pooling, 3)}."] if without_pooling else []
    )


class PreviousLayout(NamedTuple):
    """How a previous plan cut a table. It may be cut so again even if that changes training."""

    sharding_type: str
    blocks: int
    keeps_blocks: bool = False  # as its checkpoint needs, if any layout can


@dataclass(frozen=True)
class Problem:
    tables: tuple[Table, ...]
    cluster: Cluster
    batch_size: int  # per rank
    together: tuple[tuple[str, ...], ...] = ()  # each group is placed on one rank
    apart: tuple[tuple[str, ...], ...] = ()  # no two tables of a group share a rank
    assumptions: tuple[str, ...] = ()  # what was guessed for lack of input, for the report
    allow_training_changes: bool = False
    previous_layouts: Mapping[tuple[str, str], PreviousLayout] = field(
        default_factory=dict
    )  # by table key, when replanning
    replicas: Replicas | None = None  # if so, `cluster` is one sharding group
    tower_step_ms: float = 0.0  # a planned dense tower's device time, during which the host runs ahead

    def __post_init__(self) -> None:
        require_number("batch_size", self.batch_size, 1, MAX_IDS, integer=True)
        require_number("The count of tables", len(self.tables), 0, MAX_TABLES)
        for (_, name), count in Counter(table.key for table in self.tables).items():
            if count > 1:
                raise InvalidInputError(f"Table {name!r} is listed {count} times")
        first_sequences: dict[tuple[str, str | None], Table] = {}
        for table in (table for table in self.tables if table.is_sequence):
            first = first_sequences.setdefault((table.collection, table.embedding_tower), table)
            if first.dim != table.dim:
                raise InvalidInputError(
                    f"Sequence tables {first.name!r} and {table.name!r} have dims {first.dim} and {table.dim}, but "
                    f"TorchRec needs one dim in collection {table.collection!r}. Give each dim its own collection."
                )
        for table in self.tables:
            for rank in table.constraints.ranks or ():
                require_number(
                    f"Table {table.name!r}: a pinned rank", rank, 0, self.cluster.world_size - 1, integer=True
                )
            if table.constraints.ranks == ():
                raise InvalidInputError(f"Table {table.name!r} is pinned to no rank")
        for rule, groups in (("together", self.together), ("apart", self.apart)):
            for name in (name for group in groups for name in group):
                require_known(f"In {rule}, table", name, self._by_name)

    @property
    def frozen_but_trained(self) -> list[str]:
        return [table.name for table in self.tables if table.frozen and table.is_trained]

    def require_frozen_tables_kept(self) -> None:
        """No plan can keep TorchRec's sharders from training a table."""
        if (names := self.frozen_but_trained) and not self.allow_training_changes:
            raise InvalidInputError(
                f"TorchRec's sharders, which are also the default, would train {format_truncated_list(names)} although "
                "requires_grad=False. To keep tables frozen, pass shardwright.sharders.default_sharders() to both the "
                "planner and DistributedModelParallel. To accept the training, set allow_training_changes=True."
            )

    def restrict_to_group(self, groups: ShardingGroups) -> "Problem":
        """The problem of one sharding group. A single group is the whole job."""
        replicas = Replicas(groups, self.cluster)
        if replicas.count == 1:
            return self
        tables = tuple(map(restrict_for_replication, self.tables))
        notes = (replicas.format_assumption(), *self.assumptions)
        return replace(
            self, tables=tables, cluster=replicas.create_group_cluster(), assumptions=notes, replicas=replicas
        )

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        indices_by_name: dict[str, list[int]] = {}
        for index, table in enumerate(self.tables):
            indices_by_name.setdefault(table.name, []).append(index)
        return indices_by_name

    def get_table_indices(self, names: Iterable[str]) -> tuple[int, ...]:
        """As in TorchRec's constraints, a name stands for every table that has it."""
        return tuple(index for name in dict.fromkeys(names) for index in self._by_name[name])

    def list_embedding_towers(self) -> list[tuple[int, ...]]:
        indices_by_tower: dict[str, list[int]] = {}
        for index, table in enumerate(self.tables):
            if table.embedding_tower is not None:
                indices_by_tower.setdefault(table.embedding_tower, []).append(index)
        return [tuple(members) for members in indices_by_tower.values()]
