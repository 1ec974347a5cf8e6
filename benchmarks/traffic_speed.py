"""Profiling speed by the processor time of one core, and peak memory, through each interface.

python benchmarks/traffic_speed.py [--million-ids 40]
"""

import multiprocessing
import os
import tempfile
import time
import warnings
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import rich
from rich.table import Table

from shardwright.planner.traffic.logs import LogReader
from shardwright.planner.traffic.synthetic import generate_steady_batches
from shardwright.planner.traffic.tables import ProfiledTable
from support.harness import create_parser, peak_resident_mib, print_versions

ROWS = 40_000_000
# Source, tables, ids per bag, text ids, and passes over the data.
CASES = [
    ("batches", 26, 1, False, 1),
    ("batches", 4, 40, False, 1),
    ("parquet", 26, 1, False, 1),
    ("parquet", 26, 1, True, 1),
    ("parquet", 8, 10, False, 1),
    ("parquet", 800, 2, False, 1),
    ("csv", 26, 1, False, 1),
    ("csv", 26, 1, True, 1),
    ("csv", 8, 10, False, 1),
    ("parquet", 26, 1, False, 5),
    ("csv", 26, 1, False, 5),
]


def generate_columns(tables: int, ids: int) -> list[np.ndarray]:
    return [next(generate_steady_batches(ROWS, 0.6 + 0.7 * index / tables, ids, index)) for index in range(tables)]


def write_log(path: Path, tables: int, pooling: int, text: bool, samples: int) -> None:
    arrays = [pa.array(ids) for ids in generate_columns(tables, samples * pooling)]
    if text:
        arrays = [pc.binary_join_element_wise("id", array.cast(pa.string()), "") for array in arrays]
    if pooling > 1:
        arrays = [pa.ListArray.from_arrays(np.arange(samples + 1) * pooling, array) for array in arrays]
        if path.suffix == ".csv":
            arrays = [pc.binary_join(array.cast(pa.list_(pa.string())), "|") for array in arrays]
    write = pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table
    write(pa.table(arrays, [f"f{index}" for index in range(tables)]), path)


def profile_log(path: Path, tables: int, passes: int) -> float:
    watched = [ProfiledTable(f"t{index}", ROWS, (f"f{index}",)) for index in range(tables)]
    start = time.process_time()
    LogReader([path] * passes).profile(watched)
    return time.process_time() - start


def profile_batches(tables: int, pooling: int, samples: int, batch_size: int = 4096) -> float:
    import torch
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

    from shardwright.planner import profile_traffic

    warnings.simplefilter("ignore")
    names = [f"f{index}" for index in range(tables)]
    configs = [EmbeddingBagConfig(ROWS, 16, name, feature_names=[name]) for name in names]
    model = EmbeddingBagCollection(configs, device=torch.device("meta"))
    lengths = torch.full((tables * batch_size,), pooling)
    streams = [
        generate_steady_batches(ROWS, 0.6 + 0.7 * index / tables, batch_size * pooling, index)
        for index in range(tables)
    ]
    count = samples // batch_size
    made = [
        KeyedJaggedTensor(names, torch.tensor(np.concatenate(ids)), lengths=lengths)
        for ids in islice(zip(*streams), 5_000_000 // len(lengths) // pooling)
    ]
    start = time.process_time()
    profile_traffic(model, islice(cycle(made), count))
    return (time.process_time() - start) * samples / (count * batch_size)


def measure_profiling(function, *arguments) -> tuple[float, float]:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    seconds = function(*arguments)
    return seconds, peak_resident_mib() * 2**20


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--million-ids", type=float, default=40)
    ids = parser.parse_args().million_ids * 1e6
    print_versions()
    results = Table(
        "input", "tables", "ids per bag", "ids", "million ids/s", "peak MB", title="Goal: 10 million, 1,000 MB"
    )
    with tempfile.TemporaryDirectory() as directory:
        for source, tables, pooling, text, passes in CASES:
            samples = int(ids / tables / pooling)
            path = Path(directory, f"log.{source}")
            job = (profile_batches, tables, pooling, samples)
            if source != "batches":
                write_log(path, tables, pooling, text, samples)
                job = (profile_log, path, tables, passes)
            with multiprocessing.get_context("spawn").Pool(1) as executor:
                seconds, peak = executor.apply(measure_profiling, job)
            cells = (f"{ids * passes / 1e6:.0f}M", f"{ids * passes / seconds / 1e6:.1f}", f"{peak / 1e6:.0f}")
            results.add_row(source + ", text ids" * text, str(tables), str(pooling), *cells)
    rich.print(results)


if __name__ == "__main__":
    main()
