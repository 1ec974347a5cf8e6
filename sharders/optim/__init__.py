"""The fused optimizer of a sharded collection."""
