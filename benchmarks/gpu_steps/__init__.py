"""Times a training step beside TorchRec's, on NCCL ranks or on ranks that are replayed on one GPU."""

import benchmarks.gpu_check  # noqa: F401  (makes the checkout importable as `shardwright`)
