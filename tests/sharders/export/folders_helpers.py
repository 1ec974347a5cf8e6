"""What test_folders.py shares with other test files."""

from support.models import CPU, Model, one_id_each, zch
from tests.planner.cli.conftest import run  # noqa: F401


def build_small_zch(**options):
    model = Model(zch({"t": 20}, sequence=True, device=CPU, **options))
    model(one_id_each(t=range(12)))
    return model
