"""Checks Shardwright on one GPU, and writes the results to a JSON file. docs/gpu.md describes the parts."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path

# A machine with no network cannot install the checkout, whose directory may have any name.
if find_spec("shardwright") is None:
    sys.modules["shardwright"] = module_from_spec(ModuleSpec("shardwright", None, is_package=True))
    sys.modules["shardwright"].__path__.append(str(Path(__file__).parents[2]))
