"""Gives each test its marker: `integration`, `slow`, or else `unit`."""

import inspect
import subprocess
from functools import cache
from pathlib import Path

import pytest

# Files and directories whose tests compile kernels, replay long logs, search exhaustively or build many models.
SLOW_PATHS = """
    kernels/cache kernels/routing/test_compilation.py kernels/routing/test_primitives.py kernels/zch
    planner/calibration planner/cli planner/dense planner/search planner/planning/test_replanning.py
    planner/planning/test_unequal_ranks.py planner/costs/test_adaptive_cache.py planner/costs/test_h100_runs.py
    planner/costs/test_memory.py planner/costs/test_peaks.py planner/files/test_damaged_files.py
    planner/schemes/test_row_exchange.py planner/report/test_hit_rates.py planner/traffic/test_curves.py
    planner/traffic/test_ranges.py planner/traffic/test_replay.py planner/traffic/test_simulator.py
    planner/traffic/test_models.py sharders/checkpoint torchrec_cases
"""


def _imports_launcher(namespace):
    return "run_ranks" in namespace or "start_ranks" in namespace or namespace.get("subprocess") is subprocess


@cache
def _starts_processes(module):
    """Whether the test module imports a launcher, or a test helper whose module does."""
    functions = filter(inspect.isfunction, vars(module).values())
    helpers = (function for function in functions if function.__module__.startswith(("tests.", "support.")))
    return _imports_launcher(vars(module)) or any(_imports_launcher(helper.__globals__) for helper in helpers)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    directory = Path(__file__).parent
    slow_paths = [directory / name for name in SLOW_PATHS.split()]
    for item in (item for item in items if item.path.is_relative_to(directory)):
        if "browser" in item.fixturenames or _starts_processes(item.module):
            item.add_marker("integration")
        else:
            item.add_marker("slow" if any(map(item.path.is_relative_to, slow_paths)) else "unit")
