"""Compiles ZCH's Triton launches for sm_80 and sm_90, and checks that sizes and alignment add no variants."""

import numpy as np
import torch
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from shardwright.kernels.tbe.rows_cuda import fill_uniform
from shardwright.kernels.zch import batched, ops_cuda
from shardwright.kernels.zch.arrays import Candidates, UniqueIds
from shardwright.kernels.zch.backends import TORCH
from shardwright.kernels.zch.scores import POLICIES
from tests.kernels.triton_compilation import compile_variants, record_variants

CPU = torch.device("cpu")


def launch_kernels(table_count, slot_count, id_count):
    """No kernel runs, so the tensors need only their dtypes. Slices at `id_count % 2` vary the alignment."""
    modules = {f"t{i}": MCHManagedCollisionModule(slot_count, CPU, POLICIES[i % 3](), 1) for i in range(table_count)}
    arrays = batched.TableBatchedZch(modules, list(modules), dict.fromkeys(modules, 0), CPU).arrays
    ops, offsets = ops_cuda.CudaZchOps(), np.array([0] + [id_count] * table_count)
    longs, ints = (
        torch.zeros(id_count + id_count % 2, dtype=dtype)[id_count % 2 :] for dtype in (torch.int64, torch.int32)
    )
    for counts in (None, ints):
        ops.lookup(arrays, longs, longs, ints, counts)
    ops.match(arrays, UniqueIds(longs, longs, ints, offsets), offsets[1:], offsets[1:])
    for scores in (longs, ints):
        ops.mark_lowest(scores, longs, longs, id_count, longs)
        ops._replace_entries(arrays, scores, longs, offsets, Candidates(*[longs] * 5, offsets), scores)
    fill_uniform(torch.zeros(3, id_count), longs, longs, longs, longs, torch.zeros(1, 2))


if __name__ == "__main__":
    batched.get_backend = lambda _: TORCH
    ops_cuda.get_offsets = lambda sizes: np.arange(len(sizes) + 1)  # As if each table had admitted an id.
    with record_variants() as variants:
        launch_kernels(3, 100, 7)
        variant_count = len(variants)
        for sizes in [(1, 1, 1), (16, 32, 16), (200, 17, 5000)]:
            launch_kernels(*sizes)
    assert len(variants) == variant_count
    assert len({name for name, _ in compile_variants(variants)}) == 6
