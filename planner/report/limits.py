"""Collects and formats the results of the bottleneck analysis."""

from ..common.formatting import escape_controls
from ..planning.limits import MIN_GAIN, Limits, Trial
from .formats import format_ms
from .layout import Column, Row

# For each resource: its name, and the change that was tried.
_RESOURCE_LABELS = {
    "hbm": ("HBM", "twice the HBM"),
    "host_memory": ("host memory", "twice the host memory"),
    "host_cpu": ("the host's CPU", "a host CPU twice as fast"),
    "host_link": ("the host link", "a host link twice as fast"),
    "network": ("the network", "a network twice as fast"),
    "intra_host_links": ("the links within a host", "links within a host twice as fast"),
    "memory_bandwidth": ("memory bandwidth", "twice the memory bandwidth"),
    "dense_tower": ("the dense tower", "a dense tower twice as fast"),
    "table": ("table {}", "half the rows and lookups of {}"),
}


def collect_limit_metrics(limits: Limits) -> Row:
    def describe_trial(trial: Trial) -> Row:
        return {**trial._asdict(), "gain": 1 - trial.step_ms / limits.step_ms if limits.step_ms else 0.0}

    binding = limits.binding and describe_trial(limits.binding)
    return {"step_ms": limits.step_ms, "binding": binding, "trials": list(map(describe_trial, limits.trials))}


def format_limit_line(limits: Row, has_tower: bool) -> str:
    if not (binding := limits["binding"]):
        return f"no single resource: no change that was tried shortens the step by {MIN_GAIN:.0%}"
    name, change = _get_labels(binding)
    similar_gains = [
        f"; {_get_labels(trial)[1]} gains about as much"
        for trial in limits["trials"][1:]
        if trial["step_ms"] * (1 - MIN_GAIN) < binding["step_ms"]
    ]
    step = "the whole step" if has_tower else "the step"
    times = f"{format_ms(binding['step_ms'])} ms instead of {format_ms(limits['step_ms'])}"
    return f"{name}: with {change}, {step} is {times}, or {binding['gain']:.1%} shorter{''.join(similar_gains)}"


LIMIT_COLUMNS: list[Column] = [
    ("<planned again with", lambda row: _get_labels(row)[1]),
    ("step ms", lambda row: format_ms(row["step_ms"])),
    ("shorter by", lambda row: f"{row['gain']:.1%}"),
]


def _get_labels(trial: Row) -> list[str]:
    return [words.format(escape_controls(trial["table"] or "")[:80]) for words in _RESOURCE_LABELS[trial["resource"]]]
