"""Checks Shardwright on one GPU, and writes the results to a JSON file.

    python -m benchmarks.gpu_check                      # every part
    python -m benchmarks.gpu_check training --only zch
    python -m benchmarks.gpu_check --device cpu         # small sizes, with no GPU

A failure, crash or hang ends one check, and the rest go on. The exit status is 1 if a check failed or did not finish.
"""

import json
import re
import sys
import time
import traceback
from collections import Counter
from importlib import import_module
from pathlib import Path

import torch

from support.harness import create_parser, suppress_warnings, versions

from .runner import FAILED, PASSED, SKIPPED, UNFINISHED, record, run_checks

PARTS = ("training", "adaptive_cache", "shapes", "memory", "calibration", "steps", "speed", "dense")
PART_SECONDS = 440  # Leaves time to start and to stop within eight minutes.


def run_part(part, device, options):
    try:
        checks = import_module(f"{__package__}.{part}").list_checks(device)
    except Exception:  # As when torch and FBGEMM do not match.
        return [record("import", FAILED, traceback.format_exc())]
    return run_checks([check for check in checks if options.only.search(check.name)], device, options.seconds)


def parse_arguments(arguments):
    parser = create_parser(__doc__)
    parser.prog = "python -m benchmarks.gpu_check"
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default, all")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only", default="", metavar="TEXT", help="the checks whose names match this regex")
    parser.add_argument("--seconds", type=float, default=PART_SECONDS, help="for each part (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check.json"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    if not options.seconds > 0:
        parser.error(f"--seconds must be above 0, not {options.seconds:g}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --device cpu runs the checks at a small size without one")
    try:
        options.only = re.compile(options.only)
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text("")
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    except OSError as error:
        parser.error(f"cannot write {options.out}: {error.strerror}")
    return options


def main(arguments=None):
    options = parse_arguments(arguments)
    device = torch.device("cuda", 0) if options.device == "cuda" else torch.device("cpu")
    results = {"machine": versions(device.type == "cuda"), "device": device.type, "complete": False, "parts": {}}
    print(results["machine"], flush=True)
    counts = Counter()

    def save():
        plain = json.loads(
            json.dumps(results | {"counts": counts}, default=float), parse_constant=str
        )  # JSON has no NaN.
        options.out.write_text(json.dumps(plain, indent=1))

    save()
    for part in dict.fromkeys(options.parts or PARTS):
        started, found = time.monotonic(), results["parts"].setdefault(part, {"seconds": 0, "checks": []})
        for check in run_part(part, device, options):
            found["checks"].append(check)
            found["seconds"] = round(time.monotonic() - started, 1)
            counts[check["status"]] += 1
            save()  # So that a run that is cut off keeps what it found.
            if check["status"] not in (PASSED, SKIPPED):
                last_line = check["notes"][0].strip().splitlines()[-1]
                print(f"  {check['status']}: {check['name']}: {last_line[:200]}", flush=True)
        statuses = Counter(check["status"] for check in found["checks"])
        summary = ", ".join(f"{count} {status}" for status, count in sorted(statuses.items())) or "no checks"
        print(f"{part}: {summary}, in {found['seconds']:.0f} s", flush=True)
    results["complete"] = True
    save()
    print(f"Wrote {options.out}" if counts else f"No check's name matches {options.only.pattern!r}.")
    return int(bool(counts[FAILED] or counts[UNFINISHED] or not counts))


if __name__ == "__main__":
    suppress_warnings()
    sys.exit(main())
