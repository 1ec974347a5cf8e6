"""Says in a few words why a table is sharded as it is."""

from functools import cached_property

import numpy as np

from ..costs.sent import compute_byte_savings
from ..inputs.cluster import HBM, HOST
from ..planning.core import Plan
from ..schemes.compute_kernels import FUSED
from ..schemes.support import list_supported_options
from .layout import Row

_EXTERNAL_REASON = "as given"


def copy_reasons(reported: list[Row], plan: Plan) -> tuple[str | None, ...]:
    """For each table of `plan`, the reason in an earlier report, if its placement is unchanged."""
    reason_by_placement = {
        (row["collection"], row["name"], row["sharding"], row["kernel"], row["ranks"]): row["reason"]
        for row in reported
        if row["reason"] != _EXTERNAL_REASON
    }
    pairs = zip(plan.problem.tables, plan.placements)
    return tuple(
        reason_by_placement.get((*table.key, placed.scheme.name, placed.kernel.name, placed.ranks))
        for table, placed in pairs
    )


_MIN_SAVING, _MAX_SAVING = 1.05, 999  # the second keeps the column narrow


class PlacementExplainer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        problem = plan.problem
        self._memory = HBM if problem.cluster.device == "cuda" else HOST
        self._max_capacity = problem.cluster.get_capacities()[self._memory].max()
        self._constrained_names = {name for group in (*problem.together, *problem.apart) for name in group}

    @cached_property
    def _byte_savings(self) -> np.ndarray:
        return compute_byte_savings(self._plan.model.workload, self._plan.placements).clip(max=_MAX_SAVING)

    def explain(self, index: int) -> str:
        plan = self._plan
        table = plan.problem.tables[index]
        placed = plan.placements[index]
        constraints = table.constraints
        if plan.bound_ms is None:
            return (plan.reasons and plan.reasons[index]) or _EXTERNAL_REASON
        if index in plan.unmoved_tables:
            return "kept in place"
        if constraints.ranks or table.name in self._constrained_names:
            return "pinned" if constraints.ranks else "placement rule"
        kernel = placed.kernel
        if kernel.offloads and FUSED.name in (constraints.compute_kernels or (FUSED.name,)):
            return "HBM is short" if kernel.caches else "no room for a cache"
        if len(constraints.sharding_types or ()) == 1 or kernel.offloads or not kernel.modelled:
            return "constrained"
        if table.embedding_tower is not None:
            return "with its tower"
        if kernel.dense:
            is_choice = plan.problem.allow_training_changes or not table.is_trained
            return placed.scheme.traits.purpose if is_choice else "nothing else runs"
        if placed.scheme.traits.sends_rows and (saving := self._byte_savings[index]) >= _MIN_SAVING:
            return f"exchange: {saving:.{1 if saving < 9.95 else 0}f}x fewer bytes"
        if len(placed.ranks) == 1:
            return "fits on one rank"
        if len({scheme for scheme, _ in list_supported_options(table)}) == 1:
            return "sharder's only type"
        if plan.evaluation.table_bytes[:, self._memory, index].sum() > self._max_capacity:
            return "too big for a rank"
        return placed.scheme.traits.purpose
