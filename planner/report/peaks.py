"""Each pool's peak memory, and the phase of the job in which it comes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..common.formatting import format_bytes, format_truncated_list
from ..costs.peaks import PHASES, SAVING, STEPPING
from ..inputs.cluster import HOST, RESOURCES
from ..planning.core import Plan
from ..search.space import sum_by_pool

_DCP_SAVE_HINT = " Save with shardwright.sharders.save_checkpoint: plain dcp.save copies every shard to the host."


def collect_peaks(plan: Plan, resource: int, pools: int) -> list[dict[str, Any]]:
    """The peak of `resource` in each of `pools` equal groups of ranks."""
    return [
        {"bytes": max(sizes), "phase": PHASES[sizes.index(max(sizes))], "by_phase": dict(zip(PHASES, sizes))}
        for sizes in sum_by_pool(plan.evaluation.phase_bytes[resource], pools).astype(np.int64).T.tolist()
    ]


def iter_overflow_warnings(plan: Plan) -> Iterator[str]:
    budgets = plan.problem.cluster.get_budgets()
    over: dict[int, dict[int, float]] = defaultdict(dict)
    for resource, pool, excess in plan.find_overflows():
        over[resource][pool] = excess
    for resource, pools in over.items():
        worst = max(pools, key=pools.__getitem__)
        phase = collect_peaks(plan, resource, len(budgets[resource]))[worst]["phase"]
        where = f"{'host' if resource == HOST else 'rank'} {format_truncated_list(map(str, pools))}"
        when = "" if phase == PHASES[STEPPING] else f" while {phase}"
        yield (
            f"As FBGEMM really allocates, {RESOURCES[resource]} overflows its budget on {where}, by up to "
            f"{format_bytes(pools[worst])}{when}.{_DCP_SAVE_HINT if phase == PHASES[SAVING] else ''}"
        )
