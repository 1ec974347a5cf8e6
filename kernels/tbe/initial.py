"""Initial weights that depend on a seed and their position in the table, and not on how the table is cut."""

import mmap
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..private import initializers_scaled_for
from ..seeds import derived_seed, hashed, own_random_numbers
from .table_rows import NeedsWholeTable, TableRows

Initializer = Callable[[Tensor], Tensor | None]

# Part of what a seed means: another size would give other weights under a custom initializer.
BLOCK_ELEMENTS = 2**20
_HASHED_AT_ONCE = {"cpu": 2**17, "cuda": 2**21}  # Within a CPU's cache; on a GPU, about 16 MiB at once.
_MULTIPLIERS_32 = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)  # Murmur3's, as signed numbers.


class Piece(NamedTuple):
    """A rectangle of a table's weights, and where it starts in the table."""

    weights: Tensor
    row: int
    column: int


def uniform_range(init: Initializer) -> tuple[float, float] | None:
    """The bounds of TorchRec's default initializer, if `init` is that."""
    if isinstance(init, partial) and init.func is torch.nn.init.uniform_ and init.keywords.keys() == {"a", "b"}:
        return init.keywords["a"], init.keywords["b"]
    return None


def drawn_rows(init: Initializer, count: int, shape: tuple[int, int], device: torch.device) -> Tensor:
    """`count` rows for a table of `shape`. Xavier and Kaiming initializers scale them as for the whole table."""
    return _drawn(init, torch.zeros(count, shape[1], device=device), shape)


def _drawn(init: Initializer, blank: Tensor, shape: tuple[int, int]) -> Tensor:
    size = blank.shape
    with torch.no_grad(), initializers_scaled_for(*shape):
        filled = init(blank)
    rows = filled if isinstance(filled, Tensor) and filled.shape in (size, shape) else blank
    if rows.shape != size:
        raise NeedsWholeTable(f"An init_fn was given weights of the shape {tuple(size)}, but gave {tuple(rows.shape)}.")
    return rows


@torch.no_grad()
def initialise(pieces: Sequence[Piece], shape: tuple[int, int], init: Initializer, seed: int) -> None:
    """Fill one rank's `pieces` of a table."""
    pieces = [piece for piece in pieces if piece.weights.numel()]
    if bounds := uniform_range(init):
        for piece in pieces:
            _fill_uniform(piece, seed, *bounds)
    elif pieces:
        _fill_by_blocks(pieces, shape, init, seed)


def _fill_by_blocks(pieces: Sequence[Piece], shape: tuple[int, int], init: Initializer, seed: int) -> None:
    height, device = max(1, BLOCK_ELEMENTS // shape[1]), pieces[0].weights.device
    by_block: dict[int, list[Piece]] = {}
    for piece in pieces:
        for first in range(piece.row - piece.row % height, piece.row + len(piece.weights), height):
            by_block.setdefault(first, []).append(piece)

    def fill(first: int) -> None:
        blank = torch.zeros(min(height, shape[0] - first), shape[1], device=device)
        copy_block(_block(blank, first, shape, init, seed), first, by_block.pop(first, ()))

    try:
        for first in {0, (shape[0] - 1) // height * height}:  # So that all ranks fail, whichever blocks they hold.
            fill(first)
    except (RuntimeError, IndexError, ValueError, AssertionError):  # For example, it copies pretrained weights.
        whole = _block(_zeros_in_a_file(shape), 0, shape, init, seed)
        for first in range(0, shape[0], height):  # A copy of some columns to a GPU first gathers them on the host.
            copy_block(whole[first : first + height], first, pieces)
        return
    for first in list(by_block):
        fill(first)


def _block(blank: Tensor, first: int, shape: tuple[int, int], init: Initializer, seed: int) -> Tensor:
    def on_block(blank: Tensor) -> Tensor | None:
        with TableRows(blank, first, shape[0]):
            return init(blank)

    with own_random_numbers(blank.device, derived_seed(seed, first)):
        return _drawn(on_block, blank, shape)


def _zeros_in_a_file(shape: tuple[int, int]) -> Tensor:
    """The plan has no room for a whole table. The system writes these pages out when it needs their memory."""
    count, dtype = shape[0] * shape[1], torch.float32
    with tempfile.TemporaryFile() as file:
        try:
            os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)  # Or a full disk would kill the process.
        except OSError as error:
            error.add_note(
                f"An init_fn needs a whole table of the shape {shape}, which takes {count * dtype.itemsize:,} bytes in "
                f"{tempfile.gettempdir()}. Set TMPDIR to a folder with that much space for each rank."
            )
            raise
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype).view(shape)


def copy_block(block: Tensor, first: int, pieces: Sequence[Piece]) -> None:
    """Give `pieces` their parts of `block`, which has whole rows of their table from the row `first`."""
    for weights, row, column in pieces:
        start, stop = max(row, first), min(row + len(weights), first + len(block))
        if start < stop:
            weights[start - row : stop - row] = block[start - first : stop - first, column : column + weights.shape[1]]


def _fill_uniform(piece: Piece, seed: int, low: float, high: float) -> None:
    """Each weight is a hash of its position, so a column shard draws only its own columns."""
    weights, row, column = piece
    device, width = weights.device, weights.shape[1]
    columns = hashed(torch.arange(column, column + width, device=device) ^ derived_seed(seed, "columns")).int()
    for part in weights.split(max(1, _HASHED_AT_ONCE.get(device.type, 2**20) // width)):
        keys = hashed(torch.arange(row, row + len(part), device=device) ^ seed)[:, None]
        bits = (keys.int() + columns).mul_(_MULTIPLIERS_32[0])
        bits.bitwise_xor_(bits >> 15).add_((keys >> 32).int()).mul_(_MULTIPLIERS_32[1])
        bits.bitwise_xor_(bits >> 13).mul_(_MULTIPLIERS_32[0])
        part.copy_(bits.float().mul_((high - low) / 2**32).add_((high + low) / 2))
        row += len(part)
