"""Decides which candidates an outside estimator is asked about, since TorchRec's are slow."""

from collections.abc import Callable

import numpy as np

from ..schemes.compute_kernels import LOAD_FACTORS
from ..search import SearchSpace
from ..search.relaxation import compute_priced_costs, relax
from .shards import Candidates

_PRICED_OUTRIGHT = 8_000
_COARSE_STEP = 12  # through LOAD_FACTORS
_REFINEMENTS = (6, 3, 1, 1)
_PRICE_SPREAD = (0.8, 1, 1.25)


def estimate_shortlist(
    candidates: Candidates, space: SearchSpace, estimate: Callable[[Candidates], tuple[np.ndarray, np.ndarray]]
) -> SearchSpace:
    """Fill in `space`'s times and bytes, and keep only the candidates that were priced.

    Every in-memory candidate is. Offloaded ones are sampled, and then priced ever closer to those that the
    relaxation favours.
    """
    is_estimated = np.zeros(len(candidates), bool)

    def estimate_selected(is_selected: np.ndarray) -> SearchSpace:
        new = is_selected & ~is_estimated
        if new.any():
            space.ms[new], space.use[:, new] = estimate(candidates.take(new))
        is_estimated[new] = True
        return space.keep(is_estimated)

    if len(candidates) <= _PRICED_OUTRIGHT:
        return estimate_selected(~is_estimated)
    offloaded = candidates.kernel_traits.offloads
    step = np.searchsorted(LOAD_FACTORS, candidates.load_factor)
    layout = (candidates.table * len(candidates.schemes) + candidates.scheme) * (
        candidates.blocks.max() + 1
    ) + candidates.blocks
    variant = candidates.table * len(candidates.kernels) + candidates.kernel
    one_factor = (
        space.compute_table_min(np.where(candidates.kernel_traits.caches, step, len(LOAD_FACTORS)))[candidates.table]
        == step
    )
    unsplit = ~candidates.map_schemes(lambda scheme: scheme.traits.splits_columns) | (candidates.span > 1)
    unsplit |= space.compute_table_min(~unsplit)[candidates.table]
    shortlist = estimate_selected(~offloaded | (unsplit & ((step % _COARSE_STEP == 0) | one_factor)))

    for radius in _REFINEMENTS:
        possible = shortlist.keep(shortlist.is_placeable())
        relaxation = relax(possible)
        if relaxation is None:
            return estimate_selected(~is_estimated)
        is_selected = np.zeros(len(candidates), bool)
        for scale in _PRICE_SPREAD:
            preferred = possible.source[
                possible.select_cheapest(compute_priced_costs(possible, relaxation.prices * scale))
            ][candidates.table]
            distance = abs(step - step[preferred])
            is_same_layout = layout == layout[preferred]
            is_same_kernel = variant == variant[preferred]
            is_selected |= is_same_kernel & is_same_layout & (distance == radius)
            is_selected |= is_same_kernel & (distance == 0) & (radius == 1)
        shortlist = estimate_selected(is_selected)
    return shortlist
