"""Stands in for the `support` package under `python benchmarks/x.py`, when the root is not on the import path."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "support")]
