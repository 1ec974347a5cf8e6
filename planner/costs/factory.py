"""Selects the built-in cost model for a problem's hardware."""

from ..inputs.problem import Problem
from .analytic import AnalyticCostModel
from .builtin import BuiltinCostModel
from .calibrated import CalibratedCostModel
from .model import Estimator


def create_cost_model(problem: Problem, estimator: Estimator | None = None) -> BuiltinCostModel:
    """`estimator` is asked only about the kernels that the built-in models do not know."""
    model_type = CalibratedCostModel if problem.cluster.hardware.kernel_costs else AnalyticCostModel
    return model_type(problem, estimator)
