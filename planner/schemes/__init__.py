"""The ways to shard a table, one to a file; the compute kernels; and what runs where."""
