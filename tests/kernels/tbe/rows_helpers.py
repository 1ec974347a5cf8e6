"""What test_rows.py shares with other test files."""

from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen


def build_cpu_tbe(row_count, dim, **options):
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(row_count, dim, EmbeddingLocation.HOST, ComputeDevice.CPU)], **options
    )
