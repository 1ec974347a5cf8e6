"""The `adaptive_cache` compute kernel: a table in pinned host memory, trained through a cache in HBM."""
