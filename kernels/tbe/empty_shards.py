"""Lets FBGEMM's CPU kernels train beside shards with no rows, which a small table's row-wise split leaves."""

from itertools import accumulate

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen


def allow_empty_shards(tbe: SplitTableBatchedEmbeddingBagsCodegen) -> None:
    """No id may reach an empty shard."""
    if not tbe.use_cpu:
        return
    # The backward pass takes a feature that adds no rows to this list for one more of the next table's.
    starts = list(accumulate((max(rows, 1) for rows, *_ in tbe.embedding_specs), initial=0))
    tbe.hash_size_cumsum.copy_(torch.tensor([starts[table] for table in (*tbe.feature_table_map, -1)]))
    if not tbe.weights_host.numel():  # FBGEMM takes an empty host buffer for a table on a GPU.
        for name in ("weights_host", "momentum1_host"):
            setattr(tbe, name, getattr(tbe, name).new_zeros(tbe.max_D))
