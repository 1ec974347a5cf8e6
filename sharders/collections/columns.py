"""Joins the pooled outputs of a collection's sharding types in the unsharded model's order, in one copy."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

Block = Sequence[tuple[Any, int]]  # A matrix's column ranges from left to right, as (sort key, width).


class ColumnOrder:
    """Each source is one matrix, or a flat tensor that holds several, one after another."""

    def __init__(self, sources: Sequence[Sequence[Block]]) -> None:
        blocks = [block for source in sources for block in source]
        places = {key: place for place, key in enumerate(sorted(key for block in blocks for key, _ in block))}
        # Ranges that stay neighbours are copied as one run.
        firsts: list[int] = []

        def runs_of(block: Block) -> list[int]:
            widths, follower = list[int](), None
            for key, width in block:
                if places[key] != follower:
                    firsts.append(places[key])
                    widths.append(0)
                widths[-1] += width
                follower = places[key] + 1
            return widths

        self.runs = [[runs_of(block) for block in source if block] for source in sources]
        self.order = sorted(range(len(firsts)), key=firsts.__getitem__)
        self.places = sorted(range(len(firsts)), key=self.order.__getitem__)
        widths = [width for source in self.runs for block in source for width in block]
        self.joined_widths = [widths[run] for run in self.order]

    def __call__(self, *sources: Tensor) -> Tensor:
        is_joined = sources[0].shape[1:] == tuple(self.joined_widths)
        return sources[0] if is_joined else _Join.apply(self, *sources)


def _matrices(source: Tensor, blocks: list[list[int]]) -> list[Tensor]:
    widths = list(map(sum, blocks))
    if len(widths) == 1:
        return [source.view(-1, widths[0])]
    samples = source.numel() // sum(widths)
    parts = source.view(-1).split_with_sizes([samples * width for width in widths])
    return [part.view(samples, width) for part, width in zip(parts, widths)]


class _Join(torch.autograd.Function):
    """Plain `split` and `cat` would do the same, with a node in the graph for each run and more copies going back."""

    @staticmethod
    def forward(ctx: Any, columns: ColumnOrder, *sources: Tensor) -> Tensor:
        ctx.columns, ctx.shapes = columns, [source.shape for source in sources]
        runs = [
            run
            for source, blocks in zip(sources, columns.runs, strict=True)
            for matrix, widths in zip(_matrices(source, blocks), blocks)
            for run in matrix.split_with_sizes(widths, 1)
        ]
        return torch.cat([runs[run] for run in columns.order], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        columns, found = ctx.columns, list[Tensor | None]()
        runs, places = gradient.split_with_sizes(columns.joined_widths, 1), iter(columns.places)
        for shape, blocks, is_needed in zip(ctx.shapes, columns.runs, ctx.needs_input_grad[1:]):
            parts = [[runs[place] for place in islice(places, len(widths))] for widths in blocks]
            found.append(own := gradient.new_empty(shape) if is_needed else None)
            for matrix, own_runs in zip(_matrices(own, blocks) if own is not None else (), parts):
                torch.cat(own_runs, 1, out=matrix)
        return None, *found
