"""Run one as `python benchmarks/zch.py` or as `python -m benchmarks.zch`."""
