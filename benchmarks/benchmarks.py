"""Stands in for the package under `python benchmarks/x.py`, when only this folder is on the import path."""

from pathlib import Path

__path__ = [str(Path(__file__).parent)]
