"""One eviction of several tables. TorchRec sorts each whole table twice; this selects victims and merges new ids in."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torchrec.modules.mc_modules import MCHEvictionPolicy

from ..batches import joined
from .arrays import Admissions, Candidates, SlotArrays, UniqueIds
from .ops import ZchOps
from .scores import COUNTS, LAST_SEEN, compute_scores, get_policy_key, is_position_dependent


class Eviction(NamedTuple):
    """`admissions` numbers its tables from `first_table`. `steps` has each of those tables' step."""

    admissions: Admissions
    first_table: int
    steps: np.ndarray


class EvictionGroup:
    """Consecutive tables that evict in one pass."""

    def __init__(self, arrays: SlotArrays, first: int, stop: int, policies: Sequence[MCHEvictionPolicy]) -> None:
        self.first, self.stop = first, stop
        self._arrays, self._policies = arrays.slice_tables(first, stop), policies[first:stop]
        device = arrays.ids.device
        self._policy_changes = np.array(
            [
                get_policy_key(left) != get_policy_key(right) or is_position_dependent(left, device)
                for left, right in pairwise(self._policies)
            ],
            dtype=bool,
        )
        self._has_last_steps = self._arrays.offsets[:-1] >= self._arrays.last_steps_start

    def evict(
        self, ops: ZchOps, unique: UniqueIds, steps: np.ndarray, pending_steps: np.ndarray, is_due: np.ndarray
    ) -> Eviction | None:
        """The arguments cover only this group's tables. `pending_steps` counts the steps since the last eviction."""
        candidates = ops.match(self._arrays, unique, steps - pending_steps, np.where(is_due, steps, -1))
        if not candidates.offsets[-1]:
            return None
        # If all ids of a table have one age, or its policy ignores age, their order by count is their order by score.
        is_ranked = not (is_due & self._has_last_steps & (pending_steps > 1)).any()
        scores, candidate_scores = self._compute_scores(candidates, steps)
        admissions = ops.admit(self._arrays, scores, candidates, candidate_scores, is_ranked)
        return admissions and Eviction(admissions, self.first, steps.copy())

    def _compute_scores(self, candidates: Candidates, steps: np.ndarray) -> tuple[Tensor, Tensor]:
        """Score each run of tables that have the same policy and step in one call."""
        arrays, step_start = self._arrays, self._arrays.last_steps_start
        breaks = self._policy_changes | (steps[1:] != steps[:-1]) & self._has_last_steps[1:]
        results = []
        for first, stop in pairwise([0, *(breaks.nonzero()[0] + 1).tolist(), len(steps)]):
            start, end = int(arrays.offsets[first]), int(arrays.offsets[stop])
            ranking = candidates.ranking[candidates.offsets[first] : candidates.offsets[stop]]
            stored, new = {}, {}
            if start < arrays.counts.shape[0]:
                stored[COUNTS], new[COUNTS] = arrays.counts[start:end], candidates.counts.index_select(0, ranking)
            if start >= step_start:
                stored[LAST_SEEN] = arrays.last_steps[start - step_start : end - step_start]
                new[LAST_SEEN] = candidates.last_steps.index_select(0, ranking)
            results.append(compute_scores(self._policies[first], int(steps[first]), stored, new))
        scores, candidate_scores = map(joined, zip(*results))
        return scores, candidate_scores
