"""Many ways to shard tables, as arrays that are priced at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..inputs.cluster import Cluster
from ..inputs.tables import Table
from ..schemes.compute_kernels import ComputeKernel
from ..schemes.scheme import Placement, Scheme


@dataclass(frozen=True)
class Candidates:
    """Parallel arrays, sorted by table. `rows` and `width` describe a candidate's largest shard."""

    table: np.ndarray
    scheme: np.ndarray  # index into `schemes`
    kernel: np.ndarray  # index into `kernels`
    blocks: np.ndarray  # column blocks
    span: np.ndarray  # consecutive ranks that hold each block
    rows: np.ndarray
    width: np.ndarray
    load_factor: np.ndarray  # 0 without a cache
    schemes: tuple[Scheme, ...]
    kernels: tuple[ComputeKernel, ...]

    @classmethod
    def from_placements(
        cls, placements: Sequence[Placement], load_factors: np.ndarray
    ) -> tuple["Candidates", np.ndarray]:
        """An entry for each of the placements' `runs`, and each one's first rank."""
        runs = [(index, *run) for index, placement in enumerate(placements) for run in placement.iter_runs()]
        table, start, stop, rows, width = np.array(runs).T
        schemes = tuple(dict.fromkeys(placement.scheme for placement in placements))
        kernels = tuple(dict.fromkeys(placement.kernel for placement in placements))
        scheme, kernel = np.array([(schemes.index(p.scheme), kernels.index(p.kernel)) for p in placements])[table].T
        sizes = np.ones(len(table), int), stop - start, rows.astype(float), width
        return cls(table, scheme, kernel, *sizes, load_factors[table], schemes, kernels), start

    def __len__(self) -> int:
        return len(self.table)

    def take(self, chosen: np.ndarray | slice) -> "Candidates":
        return replace(self, **{field.name: getattr(self, field.name)[chosen] for field in fields(self)[:-2]})

    def map_schemes(self, read: Callable[[Scheme], object]) -> np.ndarray:
        return np.array([read(scheme) for scheme in self.schemes])[self.scheme]

    @property
    def optional_schemes(self) -> tuple[int, ...]:
        return tuple(index for index, scheme in enumerate(self.schemes) if scheme.traits.optional)

    @cached_property
    def sends_rows(self) -> np.ndarray:
        return self.map_schemes(lambda scheme: scheme.traits.sends_rows)

    @cached_property
    def kernel_traits(self) -> "KernelTraits":
        by_kernel = ([getattr(kernel, name) for kernel in self.kernels] for name in KernelTraits._fields)
        return KernelTraits(*(np.array(values)[self.kernel] for values in by_kernel))

    def create_placement(self, index: int, table: Table, cluster: Cluster, ranks: tuple[int, ...]) -> Placement:
        scheme = self.schemes[self.scheme[index]]
        kernel = self.kernels[self.kernel[index]]
        row_counts = scheme.split_rows(table, scheme.count_row_shards(cluster))
        widths = (int(self.width[index]),) * int(self.blocks[index])
        return Placement(scheme, kernel, ranks, row_counts, widths, float(self.load_factor[index]) or None)


def sum_by_rank(values: np.ndarray, first_ranks: np.ndarray, spans: np.ndarray, world_size: int) -> np.ndarray:
    """The last axis of `values` has one entry for each run of ranks. That of the result has one for each rank."""
    # Equal runs are summed first, since thousands of tables may each cover all ranks.
    runs, inverse_indices = np.unique(first_ranks * (world_size + 1) + spans, return_inverse=True)
    run_sums = np.zeros((len(runs), *values.shape[-2::-1]))
    np.add.at(run_sums, inverse_indices, values.T)
    result = np.zeros((world_size, *run_sums.shape[1:]))
    for first_rank, span, run_sum in zip(*np.divmod(runs, world_size + 1), run_sums):
        result[first_rank : first_rank + span] += run_sum
    return result.T.copy()


class KernelTraits(NamedTuple):
    """The fields of each candidate's `ComputeKernel`."""

    modelled: np.ndarray
    dense: np.ndarray
    offloads: np.ndarray
    caches: np.ndarray
    is_adaptive: np.ndarray
