"""Times a training step beside TorchRec's, under TorchRec's training pipeline.

    python -m benchmarks.gpu_steps --ranks 8 criteo-128 histories=torchrec+dedup,shardwright
    python -m benchmarks.gpu_steps --ranks 2 --device cpu --scale 0.001 criteo-16    # a rehearsal

With a GPU for each rank, the ranks run together over NCCL and the time is `measured`. Otherwise they share one GPU
and each is replayed alone: host and kernel times are measured, and those of the `nvlink` and `network` are modelled.
"""

import json
from pathlib import Path

import torch
import torch.distributed as dist

from support.harness import create_parser, print_versions
from support.ranks import run_benchmark

from .comparison import ROUND_STEPS, compare_variants
from .variants import OPTIONS, Variant
from .workloads import WORKLOADS


def parse_case(text: str) -> tuple[str, list[Variant]]:
    name, _, variants = text.partition("=")
    if name not in WORKLOADS:
        raise ValueError(f"unknown workload {name!r}; expected one of {', '.join(WORKLOADS)}")
    return name, [Variant.parse(variant) for variant in (variants or "torchrec,shardwright").split(",")]


def run_rank(options) -> None:
    device = torch.device("cpu") if options.device == "cpu" else torch.device("cuda", torch.cuda.current_device())
    for name, variants in options.cases:
        workload = WORKLOADS[name].scale(options.scale)
        for result in compare_variants(workload, variants, device, options.replay, options.steps):
            if dist.get_rank() == 0:
                line = json.dumps({"workload": name, "ranks": options.ranks} | result)
                print(json.dumps(json.loads(line, parse_float=lambda text: float(f"{float(text):.3g}"))), flush=True)
                with options.out.open("a") as file:
                    print(line, file=file)


def main(arguments: list[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.prog = "python -m benchmarks.gpu_steps"
    parser.epilog = f"Workloads: {', '.join(WORKLOADS)}\n\nA variant is torchrec or shardwright, and any options:\n"
    parser.epilog += "\n".join(f"  +{option}: {meaning}" for option, meaning in OPTIONS.items())
    parser.add_argument("cases", nargs="+", metavar="WORKLOAD[=VARIANT,...]")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--replay", action="store_true", help="replay even if there is a GPU for each rank")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies row counts and batch sizes")
    parser.add_argument("--steps", type=int, default=ROUND_STEPS, help="in each timed round (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("results/gpu-steps.jsonl"), help="results are appended")
    options = parser.parse_intermixed_args(arguments)
    try:
        options.cases = [parse_case(case) for case in options.cases]
    except ValueError as error:
        parser.error(str(error))
    if not min(options.ranks, options.steps, options.scale) > 0:
        parser.error("--ranks, --steps and --scale must be above 0")
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --device cpu --scale 0.001 rehearses without one")
    options.replay |= options.ranks > max(1, torch.cuda.device_count() * on_gpu)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    print_versions(on_gpu)
    backend = "nccl" if on_gpu and not options.replay else "gloo"
    # By its module's name, since the ranks do not import `__main__`.
    from .__main__ import run_rank

    run_benchmark(run_rank, options, world=options.ranks, backend=backend, share_gpu=on_gpu)


if __name__ == "__main__":
    main()
