"""The plan's peak memory against what CPU ranks really hold while they start, train, save and load.

The measure is each process's highest resident size, less its base: its size once a small run of the job has been freed.
So the base has Python, the libraries and the compiled kernels. A plan leaves those to the host's reserve.
"""

import ctypes
import gc
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from tabulate import tabulate
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from shardwright.planner import Planner
from shardwright.sharders import default_sharders, load_checkpoint, save_checkpoint
from support.harness import create_parser, print_versions
from support.ranks import run_benchmark

WORLD, BATCH, STEPS, TOLERANCE = 2, 512, 4, 0.1
CPU, META, MIB = torch.device("cpu"), torch.device("meta"), 2**20
OPTIMIZER = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01}
WIDTHS = {"a": 64, "b": 64, "c": 32, "d": 32}
STOCK = "torchrec"  # bags under TorchRec's sharders, with plain dcp calls
JOBS = ("bags", "zch", STOCK)
WARM_UP_ROWS = 140_000  # enough for ZCH to load its compiled kernels
STAGES = ("start", "train", "save", "load")


def model_of(job: str, rows: int) -> torch.nn.Module:
    tables = [torchrec.EmbeddingBagConfig(rows, dim, name, feature_names=[name]) for name, dim in WIDTHS.items()]
    bags = torchrec.EmbeddingBagCollection(tables, device=META)
    if job == "zch":
        remappers = {name: MCHManagedCollisionModule(rows, META, LFU_EvictionPolicy(), 2) for name in WIDTHS}
        bags = ManagedCollisionEmbeddingBagCollection(bags, ManagedCollisionCollection(remappers, tables))
    return torch.nn.Sequential(bags)


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_since_last_call() -> int:
    peak = resident_bytes("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def planned(job: str, rows: int, constraints: dict | None = None) -> tuple:
    model = model_of(job, rows)
    sharders = [EmbeddingBagCollectionSharder(OPTIMIZER)] if job == STOCK else default_sharders(OPTIMIZER)
    planner = Planner(Topology(WORLD, "cpu", local_world_size=WORLD), BATCH, constraints=constraints, quiet=True)
    return model, sharders, planner.collective_plan(model, sharders, dist.group.WORLD), planner.report.as_dict()


def live(job: str, rows: int, folder: str, constraints: dict | None = None) -> list[int]:
    """The highest resident size in each stage."""
    is_ours, (model, sharders, plan, _) = job != STOCK, planned(job, rows, constraints)
    peak_since_last_call()
    model = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
    peaks = [peak_since_last_call()]
    for _ in range(STEPS):
        ids = torch.randint(rows, (len(WIDTHS) * BATCH,))
        output = model(torchrec.KeyedJaggedTensor(list(WIDTHS), ids, lengths=torch.ones_like(ids, dtype=torch.int32)))
        (output[0] if isinstance(output, tuple) else output).values().sum().backward()
    peaks.append(peak_since_last_call())
    state = {} if is_ours else {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
    if is_ours:
        save_checkpoint(folder, model, model.fused_optimizer)
    else:
        dcp.save(state, checkpoint_id=folder)
    peaks.append(peak_since_last_call())
    if is_ours:
        load_checkpoint(folder, model, model.fused_optimizer)
    else:
        dcp.load(state, checkpoint_id=folder)
        model.load_state_dict(state["model"])
    return [*peaks, peak_since_last_call()]


def measure(job: str, rows: int, folder: str) -> tuple[dict, int, list[int]]:
    *_, report = planned(job, rows)
    alike = {table["name"]: ParameterConstraints([table["sharding"]]) for table in report["tables"]}
    live(job, WARM_UP_ROWS, f"{folder}/warm-up", alike)  # The same sharding types compile the same kernels.
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    base = resident_bytes("VmRSS")
    peaks = live(job, rows, f"{folder}/full")
    return report["ranks"][dist.get_rank()]["host_peak"], base, [peak - base for peak in peaks]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=250_000, help="of each table at the smaller size")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    options, lines, errors = parser.parse_args(), [], []
    print_versions()
    for job, rows in ((job, options.rows * scale) for job in options.jobs for scale in (1, 10)):
        with tempfile.TemporaryDirectory() as folder:
            ranks = run_benchmark(measure, job, rows, folder, world=WORLD)
        for rank, (peak, base, peaks) in enumerate(ranks):
            errors.append(max(peaks) / peak["bytes"] - 1)
            sizes = [size / MIB for size in (base, *peaks, peak["bytes"])]
            lines.append([job, f"{rows:,}", rank, *sizes, peak["phase"], f"{errors[-1]:+.1%}"])
    print("Measured MiB above the base, and the plan's modelled peak")
    print(
        tabulate(lines, ["job", "rows", "rank", "base", *STAGES, "planned", "while", "peak is off by"], floatfmt=".0f")
    )
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"A measured peak is more than {TOLERANCE:.0%} from the plan's.")


if __name__ == "__main__":
    main()
