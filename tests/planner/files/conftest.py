from tests.planner.cli.conftest import run  # noqa: F401
