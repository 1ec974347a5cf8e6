"""Each remat mode on one GPU: planned against measured memory and time, and what offloading frees and hides.

FBGEMM's CPU build is enough. Steps follow each other without waiting for the GPU, as in training.
"""

from unittest import mock

import torch
import torch.distributed as dist
from tabulate import tabulate
from torchrec.distributed.planner import Topology

from shardwright.planner.dense import REMAT_PRESETS, DenseReservation, DenseTower
from shardwright.planner.inputs.hardware import BYTES_PER_MS, PRESETS
from support.dense_towers import Cross, Hstu, Tower, Transformer, create_inputs, plan_tower
from support.harness import MemoryWatch, create_parser, print_versions, release_memory, wall_ms

TOWERS = {
    "HSTU": (Hstu, (32, 256, 1024)),
    "transformer": (Transformer, (16, 1024, 1024)),
    "DCN": (Cross, (16_384, 3328)),
}
PRECISIONS = {"bfloat16": "bfloat16", "tf32": None}  # What each autocasts to.
LAYERS = 12
STEPS = 5
MIB = 2**20


def create_topology(hardware):
    speeds = {"hbm_mem_bw": hardware.memory_bandwidth, "hbm_to_ddr_mem_bw": hardware.host_link_bandwidth}
    speeds = {name: speed * BYTES_PER_MS for name, speed in speeds.items()}
    return Topology(1, hardware.device, hardware.hbm_bytes, created_by_factory=True, **speeds)


def measure_mean_ms(action):
    def run_steps():
        for _ in range(STEPS):
            action()

    return wall_ms(run_steps) / STEPS


def copy_ms(tensor):
    """To the host and back, with nothing else running."""
    host = torch.empty(tensor.shape, pin_memory=tensor.is_cuda)
    device = tensor.detach().clone()
    return measure_mean_ms(lambda: device.copy_(host.copy_(device, non_blocking=True), non_blocking=True))


def run_passes(model, batch, autocast):
    with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=autocast is not None):
        loss = model(*batch)
    loss.backward()
    batch[0].grad = None


def compute_gradients(model, tower, batch, autocast):
    run_passes(model, batch, autocast)
    return torch.cat([weight.grad.flatten() for weight in tower.parameters()]).cpu()


def run_trial(name, mode, precision, hardware, device, shape=None, layers=LAYERS):
    """One row of figures. The gradients' gap is from the plain tower's, as a share of their norm."""
    torch.compiler.reset()
    torch.set_float32_matmul_precision("high")
    layer = TOWERS[name][0]
    shape = shape or TOWERS[name][1]
    autocast = PRECISIONS[precision]
    topology = create_topology(hardware)
    batch = create_inputs(*shape, device=device)

    def create_tower():
        torch.manual_seed(0)
        with device:
            return Tower(layer, shape[-1], layers)

    # This also makes cuBLAS's workspaces, which the plan leaves to its headroom.
    expected_gradients = compute_gradients(*[create_tower()] * 2, batch, autocast)
    watch = MemoryWatch(device)
    tower = create_tower()
    options = {"remat": mode, "autocast": autocast}
    with mock.patch("shardwright.planner.dense.trace._select_trace_device", return_value=torch.device("cpu")):
        without_gpu = DenseReservation(DenseTower(tower, batch, **options)).plan(topology, shape[0], tower)
    model, plan = plan_tower(tower, batch, topology, **options)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)

    def step():
        run_passes(model, batch, autocast)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    gap = float(
        (compute_gradients(model, tower, batch, autocast) - expected_gradients).norm() / expected_gradients.norm()
    )
    measure_mean_ms(step)
    release_memory()
    watch.restart_peak()
    measure_mean_ms(step)
    peak = max(watch.peak(), 1)
    return {
        "planned MiB": plan.hbm / MIB,
        "peak MiB": peak / MIB,
        "error %": 100 * (plan.hbm / peak - 1),
        "error % if planned without a GPU": 100 * (without_gpu.hbm / peak - 1),
        "reserved MiB": max(torch.cuda.max_memory_reserved() - watch.start, 0) / MIB,
        "planned host MiB": plan.get_budget(0).host / MIB,
        "pinned MiB": torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) / MIB,
        "modelled ms": plan.step_ms,
        "measured ms": measure_mean_ms(lambda: run_passes(model, batch, autocast)),
        "copies alone ms": layers * copy_ms(batch[0]) if plan.get_budget(0).host else None,
        "gradients' gap": gap,
    }


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--towers", nargs="+", default=list(TOWERS), choices=list(TOWERS))
    parser.add_argument("--precisions", nargs="+", default=list(PRECISIONS), choices=list(PRECISIONS))
    parser.add_argument("--cluster", default="h100-80", choices=list(PRESETS), help="the preset that models the time")
    args = parser.parse_args()
    print_versions(gpu=True)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    hardware = PRESETS[args.cluster]
    device = torch.device("cuda", 0)
    for precision in args.precisions:
        rows = [
            {"tower": name, "remat": mode} | run_trial(name, mode, precision, hardware, device)
            for name in args.towers
            for mode in REMAT_PRESETS
        ]
        formats = [*[".1f"] * (len(rows[0]) - 1), ".0e"]
        widths = [12] * len(rows[0])
        print(precision)
        print(
            tabulate([[*row.values()] for row in rows], [*rows[0]], floatfmt=formats, maxheadercolwidths=widths),
            flush=True,
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
