"""The edge between TorchRec's objects and the planner's plain data."""

from ...kernels import stack  # noqa: F401  (says what to install before TorchRec's import can fail)
