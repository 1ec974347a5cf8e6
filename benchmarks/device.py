"""What a GPU does with embedding rows, in its own memory and across the host link. Needs only torch and Triton.

    python benchmarks/device.py

Ids are uniform over a table far larger than the GPU's cache. Pinned host memory stands in for a UVM table, which
kernels also read across the link. The last lines are the figures for a preset.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from tabulate import tabulate

from support.harness import print_versions

WIDTHS = (4, 8, 16, 32, 64, 128, 256, 512)  # of fp32
POOLING, ID_BYTES = 16, 8
DEVICE_BYTES, HOST_BYTES, COPY_BYTES = 2**33, 2**31, 2**28
DEVICE_IDS, HOST_IDS = 2**22, 2**18
BLOCK_ELEMENTS = (256, 1024, 4096)  # per program; the fastest counts


@triton.jit
def pool_rows(table, ids, out, WIDTH: tl.constexpr, BAGS: tl.constexpr, POOLING: tl.constexpr):
    bags = tl.program_id(0).to(tl.int64) * BAGS + tl.arange(0, BAGS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((BAGS, WIDTH), tl.float32)
    for position in tl.static_range(POOLING):
        total += tl.load(table + tl.load(ids + bags * POOLING + position) * WIDTH + columns)
    tl.store(out + bags * WIDTH + columns, total)


@triton.jit
def update_rows(table, ids, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    rows = tl.load(ids + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None])
    places = table + rows * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(places, tl.load(places) * 0.999)


def nanoseconds(action) -> float:
    return triton.testing.do_bench(action, warmup=10, rep=60, return_mode="median") * 1e6


def row_times(memory: torch.Tensor, width: int, count: int) -> tuple[float, float]:
    """Nanoseconds per row to gather it into a bag, and to read and write it."""
    table = memory.view(-1, width)
    ids = torch.randint(len(table), (count,), device="cuda")
    out = torch.empty(count // POOLING, width, device="cuda")
    blocks = [elements // width for elements in BLOCK_ELEMENTS if elements >= width]
    gather = min(nanoseconds(lambda n=n: pool_rows[len(out) // n,](table, ids, out, width, n, POOLING)) for n in blocks)
    expected = table[ids[-POOLING * 64 :].to(table.device)].view(64, POOLING, width).sum(1)
    torch.testing.assert_close(out[-64:], expected.cuda())
    update = min(nanoseconds(lambda n=n: update_rows[count // n,](table, ids, width, n)) for n in blocks)
    return gather / count, update / count


def copy_rate(source: torch.Tensor, target: torch.Tensor) -> float:
    source, target = (each[: COPY_BYTES // 4] for each in (source, target))
    return COPY_BYTES / nanoseconds(lambda: target.copy_(source, non_blocking=True))


def main() -> None:
    device, host = torch.rand(DEVICE_BYTES // 4, device="cuda"), torch.rand(HOST_BYTES // 4).pin_memory()
    properties = torch.cuda.get_device_properties(0)
    print_versions(gpu=True)
    print(f"{properties.total_memory / 2**30:.1f} GiB")
    times = np.array([(*row_times(device, w, DEVICE_IDS), *row_times(host, w, HOST_IDS)) for w in WIDTHS])
    row_bytes = 4 * np.array(WIDTHS)
    # Each pass moves the row once, or twice for an update; a gather also reads its id and writes its share of a bag.
    gathered = row_bytes * (1 + 1 / POOLING) + ID_BYTES
    rates = np.column_stack([gathered, 2 * row_bytes + ID_BYTES, row_bytes, 2 * row_bytes]) / times
    names = ("gather", "update", "host gather", "host update")
    headings = ("row bytes", *(f"{name} ns" for name in names), *(f"{name} GB/s" for name in names))
    print(tabulate(np.column_stack([row_bytes, times, rates]), headings, floatfmt=".4g"))

    to_device = copy_rate(host, device)
    print(f"\nCopies in GB/s: {to_device:.1f} from the host and {copy_rate(device, host):.1f} to it")
    print(f"Within the device: {2 * copy_rate(device[COPY_BYTES:], device):.0f}, counting reads and writes")
    keys = torch.randint(2**31, (DEVICE_IDS,), device="cuda", dtype=torch.int32)
    print(f"Sorting 32-bit ids: {nanoseconds(lambda: keys.sort(stable=True)) / len(keys):.3f} ns each")
    bandwidth = np.median(rates[row_bytes >= 256, 0])
    preset = {
        "memory_bandwidth": bandwidth,
        "least_row_bytes": times[row_bytes <= 64, 0].mean() * bandwidth - ID_BYTES,
        "host_link_bandwidth": to_device,
        "host_link_efficiency": rates[row_bytes >= 1024, 2].mean() / to_device,
        "least_host_row_ns": times[:, 2].min(),
    }
    print(f"\n{tabulate(preset.items(), floatfmt='.4g')}")


if __name__ == "__main__":
    main()
