"""FBGEMM's table-batched embeddings (TBEs): building them, and their rows."""
