"""A plan's metrics, and their text and HTML renderings."""

from dataclasses import dataclass, field
from typing import Any

from ..inputs.problem import Problem
from ..planning.core import Plan
from ..planning.limits import Limits
from .limits import collect_limit_metrics
from .metrics import collect_metrics
from .page_data import EvaluatedLayout
from .text import render_text


@dataclass(frozen=True, repr=False)
class Report:
    """`str(report)` lists every table and rank; `summary()` is what prints at startup."""

    _metrics: dict[str, Any]
    _layout: EvaluatedLayout | None = field(default=None, compare=False)

    @classmethod
    def from_plan(cls, plan: Plan, limits: Limits | None = None) -> "Report":
        metrics = collect_metrics(plan) | ({"limits": collect_limit_metrics(limits)} if limits else {})
        return cls(metrics, EvaluatedLayout(plan.problem, plan.placements, plan.evaluation))

    @classmethod
    def create_empty(cls, problem: Problem) -> "Report":
        lists = ("warnings", "ranks", "hosts", "tables", "cached_tables", "zch_tables")
        return cls({"summary": None, "assumptions": list(problem.assumptions), **{name: [] for name in lists}})

    def as_dict(self) -> dict[str, Any]:
        """The metrics as JSON-serializable values. docs/report.md lists the keys."""
        return self._metrics

    @property
    def warnings(self) -> list[str]:
        return self._metrics["warnings"]

    def summary(self) -> str:
        return render_text(self._metrics, full=False)

    def html(self) -> str:
        """One web page with charts, which works offline."""
        from .page import render_page

        return render_page(self._metrics, self._layout)

    def __str__(self) -> str:
        return render_text(self._metrics, full=True)
