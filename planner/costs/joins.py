"""Under TorchRec's sharders, the copy that joins a pooled collection's outputs and splits their gradient.

Every rank copies all columns of its own batch, wherever the tables are. A collection needs no such copy if all its
tables are on every rank, under one scheme.
"""

from collections.abc import Sequence

import numpy as np

from ..inputs.hardware import NS_PER_MS
from ..schemes.scheme import Placement, Scheme
from .workload import Workload


def estimate_join_ms(workload: Workload, is_modelled: np.ndarray) -> np.ndarray:
    """Per collection, on every rank. Only the tables with `is_modelled` are charged."""
    is_joined = is_modelled & ~workload.sequence & ~workload.sends_requests
    elements = is_joined * workload.batch_output_elements * (1 + workload.gets_gradients) / 2
    return np.bincount(workload.collection, elements) * workload.cluster.hardware.copy_ns / NS_PER_MS


def estimate_join_savings_ms(workload: Workload, schemes: Sequence[Scheme], is_modelled: np.ndarray) -> np.ndarray:
    """Per collection and scheme, the time that each rank saves if all tables use that scheme."""
    is_on_all_ranks = [scheme.get_span(workload.cluster) == workload.cluster.world_size for scheme in schemes]
    return np.outer(estimate_join_ms(workload, is_modelled), is_on_all_ranks)


def estimate_plan_join_ms(workload: Workload, placements: Sequence[Placement]) -> float:
    is_modelled = np.array([placement.kernel.modelled for placement in placements])
    schemes = list(dict.fromkeys(placement.scheme for placement in placements))
    savings_ms = estimate_join_savings_ms(workload, schemes, is_modelled)
    is_used = np.zeros(savings_ms.shape, bool)
    is_used[workload.collection, [schemes.index(placement.scheme) for placement in placements]] = True
    is_only_scheme = is_used & (is_used.sum(1) == 1)[:, None]
    return float(estimate_join_ms(workload, is_modelled).sum() - savings_ms[is_only_scheme].sum())
