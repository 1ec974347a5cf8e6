from functools import partial

import numpy as np
import torch
from torch import nn

from shardwright.kernels.tbe import rows as reference
from shardwright.kernels.tbe.rows import get_row_reset_hooks
from shardwright.kernels.zch import reset
from shardwright.kernels.zch.arrays import get_offsets, get_segment_indices
from shardwright.kernels.zch.reset import ResetTable, RowResetter
from tests.kernels.tbe.rows_helpers import build_cpu_tbe

CPU = torch.device("cpu")


def test_fill_uniform_equals_the_torch_reference(device):
    generator = torch.Generator().manual_seed(0)
    targets, rows = torch.randperm(50, generator=generator)[:37], torch.randint(2**40, (37,), generator=generator)
    keys, bounds = torch.tensor([-(2**63), 5, 2**63 - 1]), torch.tensor([[-1.0, 3.0], [0.0, 1e-3], [7.0, 8.0]])
    arguments = targets, rows, torch.arange(37) % 3, keys, bounds
    actual, expected = torch.zeros(50, 100, device=device), torch.zeros(50, 100)
    reset.get_backend(device).fill_uniform(actual, *(tensor.to(device) for tensor in arguments))
    reference.fill_uniform(expected, *arguments)
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-6, atol=1e-6)


def reset_tables(tables, table_rows, step=1):
    offsets = get_offsets(np.array(list(map(len, table_rows))))
    rows = torch.tensor([table.row_offset + row for table, rows in zip(tables, table_rows) for row in rows])
    RowResetter(tables, CPU).reset(rows, get_segment_indices(offsets, CPU), offsets, 0, np.full(len(tables), step))


def test_default_rows_are_uniform_independent_and_seeded():
    def draw_weights(seed, step=1):
        tbe = build_cpu_tbe(20_001, 16)
        table = ResetTable(tbe, 0, partial(nn.init.uniform_, a=-1.0, b=3.0), (20_001, 16), seed)
        reset_tables([table], [range(20_000)], step)
        (weights,) = tbe.split_embedding_weights()
        assert not weights[-1].any()
        return weights[:-1]

    weights = draw_weights(0)
    assert weights.min() >= -1 and weights.max() <= 3
    assert (weights.histc(20, -1, 3) / weights.numel() * 20 - 1).abs().max() < 0.04
    assert (torch.corrcoef(torch.cat([weights[:-1], weights[1:]], dim=1).T) - torch.eye(32)).abs().max() < 0.04
    assert torch.equal(weights, draw_weights(0))
    assert len(torch.cat([weights, draw_weights(2**40), draw_weights(0, step=2)]).unique(dim=0)) == 60_000


class DenseRowStore:
    def __init__(self, row_count, dim):
        self.weights = torch.zeros(row_count, dim)

    def write_rows(self, rows, weights):
        self.weights[rows] = weights


def test_each_table_gets_its_own_initializer_in_any_store(monkeypatch):
    monkeypatch.setattr(reset, "CHUNK_ELEMENTS", {"cuda": 16})
    initializers = [
        partial(nn.init.uniform_, a=1.0, b=2.0),
        lambda rows: torch.full_like(rows, 3),
        partial(nn.init.uniform_, a=4.0, b=5.0),
        lambda rows: rows.fill_(6).mean().item(),  # It writes in place, and returns no tensor.
    ]
    fbgemm_tbe, custom_tbe, hooked_rows = build_cpu_tbe(50, 8), nn.Module(), []
    custom_tbe.row_store = DenseRowStore(50, 8)
    get_row_reset_hooks(custom_tbe).append(hooked_rows.append)
    tables = [
        ResetTable(tbe, shift + 10 * index, init_fn, (10, 8), 1000 * index)
        for index, init_fn in enumerate(initializers)
        for tbe, shift in ((fbgemm_tbe, 0), (custom_tbe, 10))
    ]
    reset_tables(tables, [[7, 0, 3]] * 8)
    (weights,) = fbgemm_tbe.split_embedding_weights()
    expected = torch.zeros(5, 10, 8)
    expected[:4, [0, 3, 7]] = torch.tensor([1.0, 3, 4, 6])[:, None, None]
    assert torch.equal(weights.floor(), expected.view(50, 8))
    assert torch.equal(custom_tbe.row_store.weights, weights.roll(10, 0))
    assert sorted(torch.cat(hooked_rows).tolist()) == [10 * table + row for table in range(1, 5) for row in (0, 3, 7)]
