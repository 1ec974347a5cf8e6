"""Fits costs to timings, and scores them on timings that they were not fitted to."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from ..inputs.hardware import NS_PER_MS, KernelCosts, is_lookup

FOLDS = 5
TYPICAL_ERROR = 0.1  # timings further off than this weigh less, since a busy machine makes some far too long
SHRINKAGE = 0.02  # shares the cost out among counts that the timings cannot tell apart


class KernelTiming(NamedTuple):
    kind: str
    group: int  # timings of the same tables are held out together
    counts: Mapping[str, float]
    forward_ms: float
    backward_ms: float = 0.0
    explained_ms: float = 0.0  # the part of `forward_ms` that other costs explain


def fit_costs(counts: np.ndarray, times: np.ndarray, explained_times: np.ndarray | float = 0.0) -> np.ndarray:
    """The non-negative cost of each column of `counts` that best predicts `times`, by relative error.

    The `known` part of each time is explained already.
    """
    shares = counts / times[:, None]
    explained = explained_times / times
    scale = np.maximum(np.sqrt((shares**2).sum(0)), 1e-30)
    prior = SHRINKAGE * np.eye(len(scale))
    weights = np.ones(len(times))
    for _ in range(5):
        rows = np.vstack([shares / scale * weights[:, None], prior])
        costs = nnls(rows, np.append(weights * (1 - explained), np.zeros(len(scale))), maxiter=1000)[0] / scale
        # Dividing by the larger of the two makes guessing half as bad as guessing double.
        ratios = np.maximum(shares @ costs + explained, 1e-3)
        weights = 1 / np.sqrt(np.minimum(ratios, 1).clip(0.3) * np.maximum(np.abs(np.log(ratios)) / TYPICAL_ERROR, 1))
    return costs


def _fit_named_costs(timings: Sequence[KernelTiming], times: Sequence[float]) -> dict[str, float]:
    if not any(times):
        return {}
    names = list(timings[0].counts)
    counts = np.array([[timing.counts[name] for name in names] for timing in timings])
    costs = fit_costs(counts, np.array(times) * NS_PER_MS, np.array([t.explained_ms for t in timings]) * NS_PER_MS)
    return {name: float(f"{cost:.3g}") for name, cost in zip(names, costs) if cost}


def _get_forward_kind(kind: str) -> str:
    """The optimizer plays no part going forward, so those timings are pooled."""
    return kind.rpartition(" ")[0].replace("shared", "pooled") if is_lookup(kind) else kind


def fit_kernels(timings: Sequence[KernelTiming]) -> dict[str, KernelCosts]:
    by_kind = defaultdict(list)
    by_forward = defaultdict(list)
    for timing in timings:
        by_kind[timing.kind].append(timing)
        by_forward[_get_forward_kind(timing.kind)].append(timing)
    forward = {kind: _fit_named_costs(same, [t.forward_ms for t in same]) for kind, same in by_forward.items()}
    return {
        kind: KernelCosts(forward[_get_forward_kind(kind)], _fit_named_costs(same, [t.backward_ms for t in same]))
        for kind, same in by_kind.items()
    }


def compute_validation_errors(timings: Sequence[KernelTiming]) -> dict[str, list[float]]:
    """Per kind, each timing's relative error under costs fitted without its tables."""
    errors = defaultdict(list)
    for fold in range(FOLDS):
        costs = fit_kernels([timing for timing in timings if timing.group % FOLDS != fold])
        for timing in timings:
            if timing.group % FOLDS == fold and timing.kind in costs:
                passes = costs[timing.kind].forward, costs[timing.kind].backward
                ns = sum(cost * timing.counts[name] for pass_costs in passes for name, cost in pass_costs.items())
                ms = ns / NS_PER_MS + timing.explained_ms
                errors[timing.kind].append(abs(ms / (timing.forward_ms + timing.backward_ms) - 1))
    return errors
