"""Tests and benchmarks share code only through `support`, and no test file imports another."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FORBIDDEN_PACKAGES = {"tests": {"benchmarks"}, "benchmarks": {"tests"}, "support": {"tests", "benchmarks"}}


def list_imported_names(path):
    """Each as a tuple of its absolute name's parts."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) - node.level + 1] if node.level else ()
            module = (*parent, *(node.module.split(".") if node.module else ()))
            yield from ((*module, alias.name) for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN_PACKAGES)
def test_package_has_no_forbidden_import(package):
    forbidden_imports = [
        (path.name, name)
        for path in (ROOT / package).rglob("*.py")
        for name in list_imported_names(path)
        if name[0] in FORBIDDEN_PACKAGES[package]
        or (name[0] in FORBIDDEN_PACKAGES and any(part.startswith("test_") for part in name))
    ]
    assert forbidden_imports == []
