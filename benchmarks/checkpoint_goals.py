"""Measures the speed goals of checkpoints, each at two sizes ten times apart.

verification: the share of a load's time that checksums take, with the files in the page cache and evicted from it.
incremental: an incremental save with 1% of the rows changed, against a full save, for plain and for ZCH tables.
tracking: a training step of a model whose changed rows are tracked, against the same step of an untracked one.
asynchronous: how long `async_save=True` blocks training, against a whole save.
many-tables: saving and loading row-exchanged tables of 1,000 rows, against TorchRec's table-wise ones under `dcp`.

The size is the rows of the largest table, or for many-tables the number of tables.
"""

import math
import os
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.checkpoints import build, compute_row_counts, load_with_torchrec, save_with_torchrec
from support.harness import Timing, create_parser, print_versions, time_interleaved, wall_ms


def format_goal(description, is_met):
    return f"{description}: {'met' if is_met else 'NOT MET'}"


def evict_from_page_cache(directory, _round):
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_verification(directory, row_count, round_count):
    from shardwright.sharders import load_checkpoint, save_checkpoint
    from shardwright.sharders.checkpoint import checksums, records

    model = build("tables", compute_row_counts("tables", row_count), "row_exchange")
    save_checkpoint(directory, model, model.fused_optimizer)

    def load(is_verified, _round):
        unverified = mock.patch.object(records, "VerifyingFileReader", lambda *args: checksums.FileReader(*args[:2]))
        with nullcontext() if is_verified else unverified:
            load_checkpoint(directory, model, model.fused_optimizer)

    results, loads = [], {is_verified: partial(load, is_verified) for is_verified in (True, False)}
    for source, prepare in {"page cache": id, "disk": partial(evict_from_page_cache, directory)}.items():
        timings = time_interleaved(loads, range(round_count + 1), prepare=prepare)
        share = 1 - timings[False].median / timings[True].median
        goal = format_goal("at most 15%", share <= 0.15)
        results.append((f"load from {source}", timings[True], f"unverified {timings[False]}", f"{share:.1%}", goal))
    return results


def run_training_step(model, batch):
    output = model(batch)
    (output[0] if isinstance(output, tuple) else output).values().sum().backward()


def create_batch(ids_by_table):
    """Return one bag for each table."""
    import torch
    from torchrec import KeyedJaggedTensor

    lengths = torch.tensor([len(ids) for ids in ids_by_table.values()], dtype=torch.int32)
    return KeyedJaggedTensor(list(ids_by_table), torch.cat(list(ids_by_table.values())), lengths=lengths)


def count_bytes(directory, excluded_names=()):
    return sum(path.stat().st_size for path in directory.iterdir() if path.name not in excluded_names)


def measure_increments(directory, row_count, round_count):
    return [
        *measure_model_increments(directory / "tables", "tables", compute_row_counts("tables", row_count), round_count),
        *measure_model_increments(directory / "zch", "zch", compute_row_counts("zch", row_count // 4), round_count),
    ]


def measure_model_increments(directory, kind, row_counts, round_count):
    """Every ZCH id of a batch is new, so each changed row is an admission."""
    import torch

    from shardwright.sharders import save_checkpoint

    model = build(kind, row_counts, "row_wise" if kind == "zch" else "row_exchange")
    save = partial(save_checkpoint, model=model, optimizer=model.fused_optimizer)
    save(directory / "chain", incremental=True)
    full_ms, increment_ms, increment_bytes = [], [], []
    for seed in range(round_count):
        generator = torch.Generator().manual_seed(seed)
        ids = {
            name: torch.randint(2**62 if kind == "zch" else count, (count // 100,), generator=generator)
            for name, count in row_counts.items()
        }
        run_training_step(model, create_batch(ids))
        old_names = {path.name for path in (directory / "chain").iterdir()} - {".metadata"}
        increment_ms.append(wall_ms(partial(save, directory / "chain", incremental=True)))
        increment_bytes.append(count_bytes(directory / "chain", old_names))
        full_ms.append(wall_ms(save, directory / "full"))
    increment, full = Timing(increment_ms), Timing(full_ms)
    fraction, speedup = max(increment_bytes) / count_bytes(directory / "full"), increment.speedup_over(full)
    return [
        (f"{kind}, time", increment, f"full {full}", f"{speedup:.1f}x", format_goal("at least 10x", speedup >= 10)),
        (f"{kind}, bytes", "", "", f"{fraction:.2%}", format_goal("under 3%", fraction < 0.03)),
    ]


def measure_tracking(directory, row_count, round_count):
    """Both variants run on one model, by switching its TBEs' forward hooks, so that they share memory and caches."""
    import torch
    from torchrec import KeyedJaggedTensor

    from shardwright.sharders import save_checkpoint
    from shardwright.sharders.walk import fused_tbes

    row_counts, batch_size = compute_row_counts("tables", row_count), 2048
    model = build("tables", row_counts, "row_exchange")
    save_checkpoint(directory, model)
    hooks = {tbe: tbe._forward_hooks for tbe in fused_tbes(model)}

    def create_random_batch(_round):
        ids = torch.cat([torch.randint(count, (batch_size,)) for count in row_counts.values()])
        return KeyedJaggedTensor(list(row_counts), ids, lengths=torch.ones(len(ids), dtype=torch.int32))

    def run_step(is_tracked, batch):
        for tbe, tbe_hooks in hooks.items():
            vars(tbe)["_forward_hooks"] = tbe_hooks if is_tracked else {}
        run_training_step(model, batch)

    steps = {is_tracked: partial(run_step, is_tracked) for is_tracked in (True, False)}
    timings = time_interleaved(steps, range(round_count * 15), warm_up=3, prepare=create_random_batch)
    overhead = timings[True].median / timings[False].median - 1
    goal = format_goal("at most 3%", overhead <= 0.03)
    return [("step", timings[True], f"untracked {timings[False]}", f"{overhead:+.1%}", goal)]


def measure_asynchronous_save(directory, row_count, round_count):
    from shardwright.sharders import save_checkpoint

    model = build("tables", compute_row_counts("tables", row_count), "row_exchange")
    save = partial(save_checkpoint, directory, model, model.fused_optimizer)
    blocked_ms, whole_ms, futures = [], [], []
    for _ in range(round_count):
        whole_ms.append(wall_ms(save))
        blocked_ms.append(wall_ms(lambda: futures.append(save(async_save=True))))
        futures.pop().result()
    blocked, whole = Timing(blocked_ms), Timing(whole_ms)
    return [("training blocked", blocked, f"whole save {whole}", f"{blocked.median / whole.median:.0%}", "")]


def measure_many_tables(directory, table_count, round_count):
    from shardwright.sharders import load_checkpoint, save_checkpoint

    row_counts, results = {f"t{index}": 1000 for index in range(table_count)}, []
    baseline = build("tables", row_counts, "table_wise", baseline=True, embedding_dim=16)
    model = build("tables", row_counts, "row_exchange", embedding_dim=16)
    for name, torchrec_call, call in (
        ("save", save_with_torchrec, save_checkpoint),
        ("load", load_with_torchrec, load_checkpoint),
    ):
        calls = {
            "baseline": lambda _, call=torchrec_call: call(directory / "baseline", baseline),
            "actual": lambda _, call=call: call(directory / "actual", model, model.fused_optimizer),
        }
        timings = time_interleaved(calls, range(math.ceil(round_count / 3) + 1))
        ratio = timings["actual"].median / timings["baseline"].median
        goal = format_goal("at most 1", ratio <= 1)
        results.append((name, timings["actual"], f"TorchRec {timings['baseline']}", f"{ratio:.2f}", goal))
    return results


SUITES = {  # Each with its larger size.
    "verification": (measure_verification, 2_000_000),
    "incremental": (measure_increments, 2_000_000),
    "tracking": (measure_tracking, 2_000_000),
    "asynchronous": (measure_asynchronous_save, 2_000_000),
    "many-tables": (measure_many_tables, 2_000),
}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("suite", choices=list(SUITES))
    parser.add_argument("--sizes", type=int, nargs="+")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--directory", help="where to write (default: the temporary directory)")
    args = parser.parse_args()

    from tabulate import tabulate

    from support.ranks import run_benchmark

    print_versions()
    (measure, larger_size), table = SUITES[args.suite], []
    for size in args.sizes or (larger_size // 10, larger_size):
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            results = run_benchmark(measure, Path(directory), size, args.rounds, world=args.ranks)[0]
        table += [(f"{size:,}", *map(str, result)) for result in results]
    print(tabulate(table, ("size", "", "median ms (spread)", "baseline", "result", "goal"), disable_numparse=True))


if __name__ == "__main__":
    main()
