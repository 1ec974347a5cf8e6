"""The best step on a small search space, by trying everything. It shares no logic with the search."""

from itertools import combinations, combinations_with_replacement

import numpy as np

from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Constraints, Feature, Table
from tests.planner.problems import create_cluster


def list_arrangements(space, candidate):
    """Every way to lay a candidate's shards on the ranks, as counts."""
    span = space.span[candidate]
    blocks = space.blocks[candidate]
    scope = space.scope[candidate]
    choose = combinations_with_replacement if span == 1 else combinations
    for starts in choose(range(0, space.world_size, span), blocks):
        ranks = [start + offset for start in starts for offset in range(span)]
        counts = np.bincount(ranks, minlength=space.world_size)
        if (
            len({rank // scope for rank in ranks}) == 1
            and (counts <= space.limits.get(space.table[candidate], 99)).all()
        ):
            yield counts


def has_rule_violation(space, table_counts):
    for group in space.groups:
        ranks = [
            rank for table in group.tables if table < len(table_counts) for rank in np.flatnonzero(table_counts[table])
        ]
        if len({rank // group.scope for rank in ranks}) > 1 if group.scope else len(set(ranks)) < len(ranks):
            return True
    return False


def get_savings_ms(savings, used):
    """For a problem of one collection."""
    return savings[0, min(used)] if savings is not None and len(used) == 1 else 0


def find_best_step_ms(space, link_ms=None, savings=None):
    """With `link_ms`, ranks wait for each other, so computing and sending each have their own busiest rank."""
    link = np.zeros(len(space.ms)) if link_ms is None else link_ms[space.source]
    options = [[] for _ in range(space.tables)]
    for candidate, table in enumerate(space.table):
        for counts in list_arrangements(space, candidate):
            use = [
                size * counts.reshape(len(pools), -1).sum(1)
                for size, pools in zip(space.use[:, candidate], space.capacity)
            ]
            ms = np.outer([space.ms[candidate] - link[candidate], link[candidate]], counts)
            options[table].append((ms, np.concatenate(use), space.cost_group[candidate], counts))
    best = np.inf

    def descend(ms, free, cost_groups, table_counts):
        nonlocal best
        step = (
            ms.max(1).sum()
            + sum(space.fixed_cost_ms[cost_group] for cost_group in cost_groups)
            - get_savings_ms(savings, cost_groups)
        )
        if (
            step - (0 if len(table_counts) == space.tables or savings is None else savings.max()) >= best
            or free.min() < 0
            or has_rule_violation(space, table_counts)
        ):
            return
        if len(table_counts) == space.tables:
            best = step
            return
        for more_ms, use, cost_group, counts in options[len(table_counts)]:
            descend(ms + more_ms, free - use, cost_groups | {cost_group}, [*table_counts, counts])

    descend(np.zeros((2, space.world_size)), np.concatenate(space.capacity), frozenset(), [])
    return best


def draw_small_problem(seed):
    """Three or four tables on up to four ranks, often short of memory, with random constraints and rules."""
    rng = np.random.default_rng(seed)
    world, local = [(2, 2), (3, 3), (4, 2), (4, 4)][rng.integers(4)]
    tables = []
    for name in "abcd"[: rng.integers(3, 5) if world < 4 else 3]:
        shardings = [None, None, ("table_wise", "table_column_wise"), ("table_row_wise", "grid_shard")][rng.integers(4)]
        kernels = [None, ("fused", "dense"), ("fused", "fused_uvm_caching")][rng.integers(3)]
        ranks = tuple(range(local)) if rng.random() < 0.15 else None
        limits = Constraints(shardings, kernels, 16, float(rng.choice([0.05, 0.3])), ranks)
        rows = int(np.exp(rng.uniform(8, 14)))
        pooling = float(np.exp(rng.uniform(0, 4)))
        tables.append(Table(name, rows, int(rng.choice([16, 32, 64])), (Feature(pooling),), constraints=limits))
    weights = sum(table.rows * table.dim * 4 for table in tables) / world
    cluster = create_cluster(world, weights * rng.uniform(0.5, 2) + 2**23, local, weights * rng.uniform(0.2, 2))
    rule = [{}, {}, {}, {"together": (("a", "b"),)}, {"apart": (("a", "b"),)}][rng.integers(5)]
    return Problem(tuple(tables), cluster, 1024, **rule, allow_training_changes=True)
