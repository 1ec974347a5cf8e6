"""Changes to a saved tensor's rows, each made one block at a time."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .reading import SavedTensor

NO_ROW = -1


def argsort_stable(values: Tensor) -> Tensor:
    """A stable argsort. torch's takes several times the memory."""
    return torch.from_numpy(values.numpy().argsort(kind="stable"))


def gather_row_blocks(saved: SavedTensor, sources: Tensor, scratch_directory: Path) -> Iterator[Tensor]:
    """The blocks of `saved[sources]`, with zeros for `NO_ROW`.

    Reading single rows would be far too slow from a disk. So one pass over the tensor distributes its rows to their
    blocks in a scratch file, and each block is then put in order in memory.
    """
    block_rows = saved.block_rows
    if len(sources) == saved.row_count and ((sources == torch.arange(len(sources))) | (sources == NO_ROW)).all():
        for rows, block_sources in zip(saved.iter_blocks(), sources.split(block_rows)):
            rows[block_sources == NO_ROW] = 0
            yield rows
        return
    with tempfile.TemporaryFile(dir=scratch_directory) as scratch:
        ends = list(range(0, len(sources), block_rows))  # Of each block's part of the file, in rows.
        for block, rows in _partition_rows(saved, sources):
            scratch.seek(ends[block] * saved.row_bytes)
            scratch.write(_get_byte_array(rows))
            ends[block] += len(rows)
        for block, block_sources in enumerate(sources.split(block_rows)):
            staged_rows = torch.empty(ends[block] - block * block_rows, *saved.shape[1:], dtype=saved.dtype)
            scratch.seek(block * block_rows * saved.row_bytes)
            scratch.readinto(_get_byte_array(staged_rows))
            rows = staged_rows.new_zeros(len(block_sources), *saved.shape[1:])
            rows[block_sources.argsort()[len(block_sources) - len(staged_rows) :]] = staged_rows
            yield rows


def _get_byte_array(rows: Tensor) -> Any:
    return rows.view(-1).view(torch.uint8).numpy()


def _partition_rows(saved: SavedTensor, sources: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Runs of rows, each with the block that needs it. A block gets its rows in their saved order."""
    block_rows = saved.block_rows
    targets = argsort_stable(sources)
    sorted_sources = sources[targets]
    boundaries = torch.searchsorted(sorted_sources, torch.arange(0, saved.row_count + block_rows, block_rows)).tolist()
    for block_index, rows in enumerate(saved.iter_blocks()):
        part = slice(boundaries[block_index], boundaries[block_index + 1])
        blocks, order = (targets[part] // block_rows).sort(stable=True)
        blocks, counts = blocks.unique_consecutive(return_counts=True)
        for block, block_sources in zip(
            blocks.tolist(), (sorted_sources[part][order] - block_index * block_rows).split(counts.tolist())
        ):
            yield block, rows[block_sources]


def merge_column_state(saved: SavedTensor, widths: Sequence[int]) -> Iterator[Tensor]:
    """Row-wise optimizer state is a mean over columns, and is saved for one column block after another."""
    row_count = saved.row_count // len(widths)
    for start in range(0, row_count, saved.block_rows):
        stop = min(start + saved.block_rows, row_count)
        total = torch.zeros(stop - start, dtype=torch.float64)
        for block, width in enumerate(widths):
            total.add_(saved.read(block * row_count + start, block * row_count + stop), alpha=width)
        yield total.div_(sum(widths)).to(saved.dtype)


def quantize_rows(rows: Tensor) -> dict[str, Tensor]:
    """As TorchRec quantizes to int8, under its names. FBGEMM ends each row with its scale and bias."""
    fused = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(rows.float(), 8)
    scale, bias = fused[:, -4:].flatten().clone().view(torch.float16).view(-1, 2).split(1, dim=1)
    return {
        "weight": fused[:, :-4].contiguous(),
        "weight_qscale": scale.contiguous(),
        "weight_qbias": bias.contiguous(),
    }
