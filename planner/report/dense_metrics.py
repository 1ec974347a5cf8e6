"""Collects the dense tower's metrics as JSON-serializable values."""

from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # They need pydantic, which a plan without a tower does not import.
    from ..dense.budget import DensePlan
    from ..dense.estimator import TowerAlternative, TowerChoice
    from ..dense.granularity import ModuleNode

Row = dict[str, Any]


def collect_dense_metrics(choice: "TowerChoice") -> Row:
    dense = choice.chosen.dense
    setup = dense.setup
    config = dense.setup.config
    width = setup.stage_ranks
    return {
        **_describe_alternative(choice.chosen),
        "basis": choice.basis,
        "parameters": choice.tree.total_elements,
        "flops_per_rank": dense.flops,
        "options": config.model_dump(mode="json"),
        "stack": setup.stack,
        "layers": len(setup.layers),
        "checkpointed": list(setup.checkpointed),
        "data_parallel": setup.data_parallel,
        "split_linears": len(dense.split_linears),
        "microbatches": setup.microbatches,
        "microbatch_size": setup.microbatch_size,
        "pipe_partitioned": config.is_partitioned(config.pipe_partitioned),
        "grad_partitioned": config.is_partitioned(config.grad_partitioned),
        "stages": [
            {"stage": stage, "ranks": [stage * width, (stage + 1) * width - 1], "layers": layers, "hbm": budget.hbm}
            | asdict(budget)
            for stage, (layers, budget) in enumerate(zip(setup.layout, dense.stages))
        ],
        "granularity": _describe_granularity(choice.tree, dense) if config.module_granularity_threshold else None,
        "alternatives": [
            _describe_alternative(alternative) | {"chosen": alternative is choice.chosen}
            for alternative in choice.alternatives
        ],
    }


def _describe_alternative(alternative: "TowerAlternative") -> Row:
    dense = alternative.dense
    return {
        "remat": dense.setup.config.remat.mode,
        "module_granularity_threshold": dense.setup.config.module_granularity_threshold,
        "fsdp_units": len(dense.units),
        "hbm_bytes": dense.hbm,
        "tower_ms": dense.step_ms,
        "tables_ms": alternative.tables_ms,
        "contention_ms": alternative.contention_ms,
        "step_ms": alternative.step_ms,
    }


def _describe_granularity(tree: "ModuleNode", dense: "DensePlan") -> Row:
    coalesced = tree.find_coalesced(dense.setup.config.module_granularity_threshold)
    chosen = set(coalesced)
    names_by_group: dict[tuple[int, str, bool], list[str]] = defaultdict(list)
    for node in tree.walk():
        if node.granularity is not None:
            names_by_group[node.granularity, node.kind, node.name in chosen].append(node.name)
    modules = [
        {"granularity": granularity, "class": kind, "coalesced": is_chosen, "names": names}
        for (granularity, kind, is_chosen), names in sorted(names_by_group.items())
    ]
    smallest = max(modules[0]["granularity"], 1) if modules else None  # type: ignore[call-overload]
    return {"coalesced": coalesced, "smallest_threshold": smallest, "modules": modules}
