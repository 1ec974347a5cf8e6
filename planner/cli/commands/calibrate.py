import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ...common.errors import InvalidInputError, PlanningError
from ..options import JsonFile
from ..output import check_outputs, write_outputs

Device = Annotated[str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. A GPU if there is one.")]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=1024, metavar="N", help="CPU threads, as a rank will have. torchrun gives each rank 1."),
]


@contextmanager
def _convert_import_error() -> Iterator[None]:
    try:
        yield
    except ImportError as error:  # It says what to install.
        raise PlanningError(str(error)) from None


def _set_threads(threads: int | None) -> None:
    import torch

    if threads or "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads or 1)


def calibrate(
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the profile.")] = Path("hardware.json"),
    seconds: Annotated[float, typer.Option(metavar="N", help="About how long to spend timing.")] = 110,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Time this machine, and write its hardware profile.

    It needs torch, FBGEMM and TorchRec, and an otherwise idle machine. Under torchrun it times the collectives too.

    \b
    For example:
      shardwright calibrate --out machine.json
      torchrun --standalone --nproc-per-node 8 --no-python shardwright calibrate --out machine.json
      shardwright plan tables.csv cluster=machine.json
    """
    is_first_rank = os.environ.get("RANK", "0") == "0"
    check_outputs([out] if is_first_rank else [])
    with _convert_import_error():
        from ...calibration.calibrate import calibrate_job
    from ...files.profiles import serialize_profile

    _set_threads(threads)
    result = calibrate_job(device, seconds)
    if is_first_rank:
        write_outputs(str(result), {out: serialize_profile(result)})


def measure(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan file: ours, or one saved from TorchRec's.")],
    hardware: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Predict with this profile instead of the plan's hardware.")
    ] = None,
    rank: Annotated[list[int] | None, typer.Option(metavar="N", help="Only this rank. May be repeated.")] = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Steps per rank, the first of them a warm-up.")] = 6,
    memory_gib: Annotated[
        float | None, typer.Option(metavar="N", help="Shorten a rank's largest shards until they fit in this.")
    ] = None,
    device: Device = None,
    threads: Threads = None,
    json: JsonFile = None,
) -> None:
    """Time a plan's lookups here, beside their predicted time.

    It needs torch, FBGEMM and TorchRec. Ranks run sequentially, so one machine can measure a plan for any number of
    them.

    \b
    For example:
      shardwright measure plan.json --hardware machine.json
    """
    from ...calibration.hardware_profile import load_hardware
    from ...files.plan_file import read_plan
    from ...files.storage import format_json

    check_outputs([json], filter(None, [plan, hardware]))
    if memory_gib is not None and not 0.001 <= memory_gib <= 2**24:
        raise InvalidInputError(f"--memory-gib must be from 0.001 to {2**24:,}, not {memory_gib}")
    evaluated_plan = read_plan(plan).evaluate()
    speeds = load_hardware(hardware) if hardware else None
    with _convert_import_error():
        from ...calibration.measure import measure as measure_plan

    _set_threads(threads)
    max_bytes = None if memory_gib is None else int(memory_gib * 2**30)
    result = measure_plan(evaluated_plan, device=device, hardware=speeds, ranks=rank, steps=steps, most_bytes=max_bytes)
    write_outputs(str(result), {json: format_json(result.as_dict())} if json else {})
