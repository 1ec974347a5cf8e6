"""Imports run one way, and folders show the flow."""

import ast
import re
import tomllib
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parents[1]
# Each source folder's modules and folders, lowest first. One may import only those before it.
LAYERS = {
    "planner": "common inputs schemes search costs dense planning files traffic report calibration bridge api cli",
    "sharders": "optim tracking collections runtime walk plain zch checkpoint dense statistics defaults export",
    "kernels": "stack collectives compiling distinct_cpu private seeds batches"
    " routing pooling cache tbe zch dense timing",
}
MAY_USE = {"kernels": (), "planner": ("kernels",), "sharders": ("planner", "kernels")}
# These only gather public names, from any layer. So nothing in their own source folder imports them.
FACADES = {("planner",), ("sharders",), ("kernels",), ("planner", "dense")}
UPWARD_IMPORTS = [(("planner", "calibration", "sharded_steps"), ("sharders",))]  # to time whole steps
CLI = ("planner", "cli")
MOST_LOOSE_MODULES = 7


def module_of(path):
    return tuple(part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__")


MODULES = {module_of(path): path for folder in MAY_USE for path in (ROOT / folder).rglob("*.py")}


def imported_by(path):
    """Also inside functions, and for type checking only."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = (*package[: len(package) - node.level + 1], *(node.module.split(".") if node.module else ()))
            yield from ((*source, each.name) if (*source, each.name) in MODULES else source for each in node.names)


IMPORTS = nx.DiGraph((module, used) for module, path in MODULES.items() for used in imported_by(path))


def test_source_folders_import_one_way():
    """The command line is the top layer: it may import any package, and nothing imports it."""
    library_imports = [(importer, imported) for importer, imported in IMPORTS.edges if importer[:2] != CLI]
    violations = [(a, b) for a, b in library_imports if b[:2] == CLI or b[0] not in (a[0], *MAY_USE[a[0]])]
    assert violations == UPWARD_IMPORTS


def test_no_module_is_imported_by_a_string():
    """Such an import would be missing from `IMPORTS`. The exceptions name only modules outside the package."""
    pattern = re.compile(r"\b(import_module|__import__|resolve_name|spec_from_file_location)\b")
    sources = {path: path.read_text() for path in MODULES.values()}
    importers = {path for path, source in sources.items() if pattern.search(source)}
    assert {path.stem for path in importers} <= {"stack", "version_check", "export"}
    assert [path for path in importers if re.search(r"""[(]f?["']\.+[\w{]|["']shardwright\.""", sources[path])] == []


@pytest.mark.parametrize("folder", LAYERS)
def test_no_layer_imports_a_higher_one(folder):
    layers = LAYERS[folder].split()
    assert set(layers) == {module[1] for module in MODULES if module[0] == folder and module[1:]}
    inner = [(one, used) for one, used in IMPORTS.edges if one[0] == used[0] == folder and one not in FACADES]
    assert [(one, used) for one, used in inner if used in FACADES or layers.index(used[1]) > layers.index(one[1])] == []


@pytest.mark.parametrize("folder", LAYERS)
def test_there_is_no_import_circle(folder):
    own = IMPORTS.subgraph(module for module in MODULES if module[0] == folder)
    assert next(nx.simple_cycles(own), None) is None


@pytest.mark.parametrize("folder", LAYERS)
def test_few_modules_lie_loose(folder):
    assert len(list((ROOT / folder).glob("[!_]*.py"))) <= MOST_LOOSE_MODULES


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(("shardwright", *module_of(path.parent / "__init__"))) for path in MODULES.values()}


def test_only_the_registry_names_a_scheme():
    """Calibration times shards as table-wise tables."""
    schemes = set(IMPORTS["planner", "schemes", "registry"]) - {("planner", "schemes", "scheme")}
    users = {one for one, used in IMPORTS.edges if used in schemes and used[1] == "schemes"}
    assert {one[:2] for one in users} <= {("planner", "schemes"), ("planner", "calibration")}
