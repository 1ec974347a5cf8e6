"""Times each feature through each of its interfaces, on a usual input and on one ten times as large. Linux only.

    python benchmarks/interfaces.py [FEATURE ...] [--repeats N]

The usual input is 500 tables on 48 GPUs whose HBM holds 90% of the weights, a log of 5 million ids, 30 plain tables
on two ranks, or two ZCH tables of 200,000 slots.

A command's figures are its whole process's. A Python call is the first in its process, and its memory is what it adds
to the peak. The page's is its JavaScript heap, in headless Chromium.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from support.harness import Timing, create_parser, print_versions, run_interleaved

SCALES = (1, 10)


def _call(folder, name, *arguments):
    with chdir(folder):
        return getattr(import_module("benchmarks.interface_calls"), name)(*arguments)


@cache
def _worker():
    """Linux counts a parent's memory towards its child's peak, so torch is kept out of this process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def with_torch(name, *arguments):
    return _worker().submit(_call, Path.cwd(), name, *arguments).result()


class Command(NamedTuple):
    line: str

    def measure(self, scale, settings):
        shutil.rmtree("exported", ignore_errors=True)
        command = [sys.executable, "-m", "shardwright.planner.cli", *self.line.format(**settings).split()]
        with tempfile.TemporaryFile("w+") as errors:
            started = time.perf_counter()
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
            if process.returncode:
                errors.seek(0)
                raise SystemExit(f"{' '.join(command)} failed:\n{errors.read()}")
        return seconds, usage.ru_maxrss / 1024


class Call(NamedTuple):
    name: str  # in interface_calls
    ranks: int = 1

    def measure(self, scale, settings):
        return with_torch("measure", self.name, scale, self.ranks)


class Browse(NamedTuple):
    """Until the charts are drawn."""

    action: str

    def measure(self, scale, settings):
        from playwright.sync_api import sync_playwright

        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
            actions = {
                "open": lambda: page.goto(Path("page.html").resolve().as_uri()),
                "sort": lambda: page.click("th >> text=Rows"),
                "filter": lambda: page.fill("#filter", "table_1"),
            }
            for action in dict.fromkeys(["open", self.action]):
                started = time.perf_counter()
                actions[action]()
                page.evaluate("new Promise(painted => requestAnimationFrame(() => setTimeout(painted)))")
                seconds = time.perf_counter() - started
            return seconds, page.context.new_cdp_session(page).send("Runtime.getHeapUsage")["usedSize"] / 2**20


def _plan(tables, options=""):
    return Command(f"plan {tables} {{cluster}} world_size={{ranks}} {options}")


_BROWSING = {f"Chromium: {action}": Browse(action) for action in ("open", "sort", "filter") if shutil.which("chromium")}
# For each feature: the inputs to write, and what to time.
FEATURES = {
    "start": ((), {"--help": Command("--help"), "config": Command("config")}),
    "plan": (
        ("lists",),
        {
            "Planner.plan": Call("plan"),
            "plan, JSON": _plan("tables.json"),
            "plan, CSV": _plan("tables.csv"),
            "plan --out, YAML": _plan("tables.yaml", "--out out.json"),
        },
    ),
    "replan": (
        ("lists", "plans"),
        {"Planner(previous=)": Call("replan"), "plan --previous": _plan("tables.json", "--previous older.json")},
    ),
    "limits": (
        ("lists",),
        {"Planner.find_limits": Call("find_limits"), "plan --limits": _plan("tables.json", "--limits")},
    ),
    "report": (("plans",), {"Planner.evaluate": Call("report"), "report --full": Command("report plan.json --full")}),
    "html": (
        ("plans", "page"),
        {"Report.html": Call("html"), "report --html": Command("report plan.json --html out.html"), **_BROWSING},
    ),
    "files": (("plans",), {f"Planner.{name}": Call(name) for name in ("export_tables", "save", "load")}),
    "diff": (("plans",), {"diff": Command("diff older.json plan.json")}),
    "sweep": (
        ("lists",),
        {"sweep of 3": Command("sweep tables.json {cluster} world_size={ranks} reserved_share=0.1,0.15,0.2")},
    ),
    "profile": (
        ("logs",),
        {
            "profile_traffic": Call("profile"),
            "profile, Parquet": Command("profile logged.json log.parquet --out traffic.json"),
            "profile, CSV": Command("profile logged.json log.csv --out traffic.json"),
        },
    ),
    "exchange": (
        (),
        {
            "plan, shard, first step": Call("start_training", ranks=2),
            "10 steps on 2 ranks": Call("plain_steps", ranks=2),
        },
    ),
    "zch": ((), {"10 steps on 2 ranks": Call("zch_steps", ranks=2)}),
    "checkpoint": (
        ("checkpoint",),
        {"save on 2 ranks": Call("save_model", ranks=2), "load from 2 ranks on 3": Call("load_model", ranks=3)},
    ),
    "export": (
        ("checkpoint",),
        {
            "export_for_serving": Call("export"),
            "export --to unsharded": Command("export checkpoint exported --to unsharded"),
        },
    ),
}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=f"of {', '.join(FEATURES)}; all by default")
    parser.add_argument("--repeats", type=int, default=1, metavar="N", help="show the fastest of this many runs")
    arguments = parser.parse_args()
    chosen = arguments.features or list(FEATURES)
    if unknown := set(chosen) - set(FEATURES):
        parser.error(f"there is no feature {unknown.pop()!r}")
    written = {scale: {} for scale in SCALES}
    _worker().submit(print_versions).result()
    print(
        f"{'':38}{'seconds: usual':>14}{'x10':>8}{'growth':>8}{'peak MiB: usual':>20}{'x10':>8}{'growth':>8}"
        f"{'spread: usual':>18}{'x10':>9}"
    )
    with tempfile.TemporaryDirectory() as folder:

        def measure(interface, inputs, scale, _):
            Path(folder, str(scale)).mkdir(exist_ok=True)
            with chdir(Path(folder, str(scale))):
                for name in (name for name in inputs if name not in written[scale]):
                    written[scale][name] = with_torch(f"write_{name}", scale)
                return interface.measure(scale, written[scale].get("lists", {}))

        for feature in chosen:
            inputs, interfaces = FEATURES[feature]
            for name, interface in interfaces.items():
                turns = {scale: partial(measure, interface, inputs, scale) for scale in SCALES}
                runs = run_interleaved(turns, range(arguments.repeats), warm_up=0).values()
                (seconds, mib), (more_seconds, more_mib) = map(min, runs)
                spread, more_spread = (Timing(1000 * run[0] for run in each).spread_text for each in runs)
                print(
                    f"{feature:12}{name:26}{seconds:14.2f}{more_seconds:8.2f}{more_seconds / seconds:8.1f}"
                    f"{mib:20.0f}{more_mib:8.0f}{more_mib / max(mib, 1):8.1f}{spread:>18}{more_spread:>9}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
