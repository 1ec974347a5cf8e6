"""The interface of a sharding scheme, and the placement of one table's shards."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, product
from typing import NamedTuple

from ..inputs.cluster import Cluster
from ..inputs.tables import CollectionKind, Table
from .compute_kernels import ComputeKernel
from .data_flow import DataFlow
from .training import TrainingChange

ONLY_IF_NAMED = "it is used only where a constraint names it"


class Shard(NamedTuple):
    rank: int
    row: int  # the rows of the row shards before it
    column: int
    rows: int
    width: int


@dataclass(frozen=True)
class SchemeTraits:
    name: str  # its sharding type in constraints, plans and files
    purpose: str  # the report's reason for choosing it
    collections: tuple[CollectionKind, ...]  # for which default_sharders() offer it, and outside which it cannot run
    kernels: tuple[ComputeKernel, ...]  # that they offer with it
    splits_columns: bool
    saves_shards: bool  # under the keys of a sharded table and its fused optimizer
    needs_one_output_dtype: bool  # on all ranks, under TorchRec's sharders
    divides_means_late: bool  # TorchRec's shards sum their bags, and the division by length follows
    sends_rows: bool  # owners return a pooled table's distinct rows, and the requesting rank pools them
    optional: bool  # the search also runs without it, so that offering it never gives a slower plan
    runtime_flow: DataFlow  # under our sharders
    torchrec_flow: DataFlow | None  # under TorchRec's, if they can run it


class Scheme(ABC):
    """A way to shard. No part has a default: a scheme that lacks one cannot be created.

    It cuts a table into column blocks, and each block into row shards on consecutive ranks.
    """

    @property
    @abstractmethod
    def traits(self) -> SchemeTraits: ...

    @property
    def name(self) -> str:
        return self.traits.name

    def get_data_flow(self, uses_runtime: bool) -> DataFlow:
        return self.traits.runtime_flow if uses_runtime else self.traits.torchrec_flow or self.traits.runtime_flow

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def count_row_shards(self, cluster: Cluster) -> int:
        """The row shards of a block."""

    @abstractmethod
    def get_span(self, cluster: Cluster) -> int:
        """The ranks of a block. If they are more than its row shards, they hold copies."""

    @abstractmethod
    def get_max_span(self, cluster: Cluster) -> int:
        """All of a table's blocks are in one aligned run of this many ranks."""

    @abstractmethod
    def split_rows(self, table: Table, parts: int) -> tuple[int, ...]:
        """The row shards' row counts, in descending order."""

    @abstractmethod
    def get_max_shard_rows(self, table: Table, parts: int) -> int:
        """The first of `split_rows`, without building the list."""

    @abstractmethod
    def list_row_ranges(self, placement: "Placement") -> tuple[Sequence[int], Sequence[int]]:
        """In row order: each range's row count, and the index of the row shard that holds it."""

    @abstractmethod
    def get_rank_offset(self, table: Table) -> int:
        """Row shard i is on its block's rank i plus this offset, modulo the number of row shards."""

    @abstractmethod
    def select_widths(self, table: Table, runnable: list[int], cluster: Cluster, required_blocks: int) -> list[int]:
        """The block widths to try, of those that the kernel runs. A checkpoint may have `kept_blocks` blocks."""

    @abstractmethod
    def get_unsupported_reason(self, table: Table, cluster: Cluster) -> str | None:
        """Why it may not shard this table, or None. Only a table with ZCH or buckets may be refused for its height."""

    @abstractmethod
    def list_simpler_equivalents(self, cluster: Cluster) -> list["Scheme"]:
        """Schemes that do the same work at the same width, and can go wherever this one can."""

    @abstractmethod
    def list_training_changes(self, table: Table, blocks: int, device: str) -> list[TrainingChange]:
        """How a trained table then differs from the whole one on one rank."""

    @abstractmethod
    def export_shards(self, placement: "Placement") -> list[Shard] | None:
        """The shards of its `ParameterSharding`'s `sharding_spec`, or None for no spec."""

    @abstractmethod
    def restore_sizes(self, table: Table, shards: Sequence[Shard]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The row counts and widths that `export_shards` made these shards from."""


@dataclass(frozen=True)
class Placement:
    """The table cut into `widths` column blocks of `row_counts` row shards; `ranks` goes block by block."""

    scheme: Scheme
    kernel: ComputeKernel
    ranks: tuple[int, ...]
    row_counts: tuple[int, ...]
    widths: tuple[int, ...]
    load_factor: float | None = None
    cache: int = 0  # tables with different numbers are kept from sharing a cache

    @property
    def copies(self) -> int:
        return len(self.ranks) // (len(self.row_counts) * len(self.widths))

    def has_empty_shards(self, table: Table) -> bool:
        """A rank that gets no row of an exchanged table has no shard of it, unless the table is ZCH."""
        return not min(self.row_counts) and (table.zch is not None or not self.scheme.traits.sends_rows)

    def as_allocated(self, table: Table) -> "Placement":
        """With the row shards' heights on the ranks that the sharder really gives them."""
        split = -self.scheme.get_rank_offset(table) % len(self.row_counts)
        return replace(self, row_counts=self.row_counts[split:] + self.row_counts[:split]) if split else self

    def shards(self) -> Iterator[Shard]:
        columns = zip(accumulate(self.widths, initial=0), self.widths)
        rows = zip(accumulate(self.row_counts, initial=0), self.row_counts)
        return (
            Shard(rank, row, column, row_count, width)
            for rank, ((column, width), (row, row_count), _) in zip(
                self.ranks, product(columns, rows, range(self.copies))
            )
        )

    def iter_runs(self) -> Iterator[tuple[int, int, int, int]]:
        """Equal shards on consecutive ranks, few even on a thousand ranks: start, stop, rows, width."""
        copies = self.copies
        for start, width in zip(self.ranks[:: len(self.row_counts) * copies], self.widths):
            for row_count, equal in groupby(self.row_counts):
                stop = start + len(list(equal)) * copies
                yield start, stop, row_count, width
                start = stop
