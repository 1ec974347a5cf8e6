import errno
import re
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from scipy import stats
from torch import nn

from shardwright.kernels.tbe.initial import BLOCK_ELEMENTS, Piece, initialise

DIM = 96
ROWS = 2 * BLOCK_ELEMENTS // DIM + 500
UNIFORM = partial(nn.init.uniform_, a=-0.25, b=0.75)


def drawn(init, row_cuts=(), column_cuts=(), seed=7):
    whole = torch.zeros(ROWS, DIM)
    for row, rows in zip((0, *row_cuts), whole.tensor_split(row_cuts)):
        for column, piece in zip((0, *column_cuts), rows.tensor_split(column_cuts, 1)):
            initialise([Piece(piece, row, column)], (ROWS, DIM), init, seed)
    return whole


@pytest.mark.parametrize("init", [UNIFORM, nn.init.normal_, nn.init.trunc_normal_, lambda w: torch.randn(w.shape)])
def test_weights_follow_the_seed_and_not_the_cuts(init):
    state, whole = torch.get_rng_state(), drawn(init)
    assert torch.equal(whole, drawn(init, (0, 1, 11_000, ROWS), (4, 64)))
    assert (whole != drawn(init, seed=8)).float().mean() > 0.999
    assert len(whole.unique(dim=0)) == ROWS
    assert torch.equal(state, torch.get_rng_state())


def test_hashed_weights_look_like_independent_uniform_ones():
    whole = drawn(UNIFORM)
    assert stats.kstest(whole.flatten(), "uniform", (-0.25, 1)).pvalue > 1e-3
    # Marchenko and Pastur's bounds for the singular values of a matrix with independent entries.
    singular = torch.linalg.svdvals((whole - 0.25) * (12 / ROWS) ** 0.5)
    assert (singular - 1).abs().max() < 1.1 * (DIM / ROWS) ** 0.5
    neighbours = torch.corrcoef(torch.stack([whole[1:].flatten(), whole[:-1].flatten()]))
    assert abs(neighbours[0, 1]) < 4 / whole.numel() ** 0.5


@pytest.mark.parametrize(
    "init", [nn.init.xavier_uniform_, nn.init.kaiming_uniform_, lambda w: nn.init.kaiming_normal_(w, mode="fan_out")]
)
def test_scaled_initializers_give_the_whole_tables_deviation(init):
    torch.testing.assert_close(drawn(init, (100,), (32,)).std(), init(torch.empty(ROWS, DIM)).std(), rtol=0.01, atol=0)


def test_a_custom_initializer_sees_blocks_of_the_full_width():
    shapes = []
    drawn(lambda block: shapes.append(block.shape), column_cuts=(32,))
    assert {width for _, width in shapes} == {DIM}
    assert max(rows for rows, _ in shapes) <= BLOCK_ELEMENTS // DIM


def test_an_initializer_may_copy_pretrained_weights():
    pretrained = torch.randn(ROWS, DIM)
    assert torch.equal(drawn(lambda weights: weights.copy_(pretrained), (100,), (32,)), pretrained)


PRETRAINED = torch.arange(100.0 * DIM).view(100, DIM)
BY_ROW_NUMBER = {
    "padding row": (lambda w: w.__setitem__(0, 0), True),
    "through data": (lambda w: w.data[-1].zero_(), True),
    "across blocks": (lambda w: w[5:20_000:7, :8].mul_(3), True),
    "columns": (lambda w: w[..., 3].zero_(), True),
    "mask": (lambda w: w.__setitem__(w > 0, 2), True),
    "list of rows": (lambda w: w.__setitem__([1, 2], 0), False),
    "index_fill_": (lambda w: w.index_fill_(0, torch.tensor([3]), 0), False),
    "some pretrained rows": (lambda w: w[:100].copy_(PRETRAINED), False),
}


@pytest.mark.parametrize(("change", "stays_in_blocks"), BY_ROW_NUMBER.values(), ids=BY_ROW_NUMBER)
def test_row_numbers_in_an_initializer_are_the_tables(change, stays_in_blocks):
    heights = []

    def init(weights):
        heights.append(len(weights))
        change(weights.fill_(1))
        return weights

    found = drawn(init, (1, 11_000), (32,))
    assert (max(heights) < ROWS) == stays_in_blocks
    assert torch.equal(found, init(torch.empty(ROWS, DIM)))


def test_each_block_is_drawn_once():
    calls = []
    drawn(lambda block: calls.append(len(block)))
    assert sum(calls) == ROWS


WHOLE = torch.arange(float(ROWS * DIM)).view(ROWS, DIM)


def _asserts_the_shape(weights):
    assert weights.shape == WHOLE.shape
    weights.copy_(WHOLE)


@pytest.mark.parametrize("init", [lambda w: setattr(w, "data", WHOLE), lambda _: WHOLE, _asserts_the_shape])
def test_other_ways_to_give_pretrained_weights(init):
    assert torch.equal(drawn(init, (11_000,), (32,)), WHOLE)


def own_bytes():
    """What the process holds that the system cannot write out to a file."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_whole_table_takes_no_memory_of_the_process():
    shape, shard, during = (2**19, 64), torch.zeros(10, 64), []

    def init(weights):
        weights.fill_(1)[[3]] = 0
        during.append(own_bytes())

    before = own_bytes()
    initialise([Piece(shard, 0, 0)], shape, init, 0)
    assert shard.sum(1).tolist() == [64, 64, 64, 0, *[64] * 6]
    assert max(during) - before < 4 * shape[0] * shape[1] / 4


def test_a_full_disk_is_named():
    full = mock.patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(OSError, match=r"(?s)No space.*whole table.*TMPDIR"):
        drawn(_asserts_the_shape)
