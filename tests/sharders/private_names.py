"""Finds the private names of torch, TorchRec and FBGEMM in sharders/ and kernels/."""

import ast
import inspect
import re
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from shardwright import sharders

ROOT = Path(sharders.__file__).parents[1]
NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}


class Use(NamedTuple):
    file: str
    name: str
    node: ast.AST
    function: ast.AST | None  # The innermost one around it.


@cache
def _attributes(kind):
    try:
        source = inspect.getsource(kind)
    except (OSError, TypeError):  # A native or generated class has none.
        source = ""
    return {*vars(kind), *re.findall(r"\bself\.(_\w+)", source)}


def _inherited(kind):
    """What a class, or one that mixes it in, gets from the libraries."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith(("torch", "fbgemm")))
    return set().union(*map(_attributes, bases), *map(_inherited, kind.__subclasses__()))


def _is_own(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def uses_in(file, source, classes):
    """`classes` has the file's classes by name."""
    tree = ast.parse(source)
    methods = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}

    def names(node, inherited):
        match node:
            case ast.Attribute(value=owner, attr=name):
                if name in inherited or not (_is_own(owner) or name in methods | NAMED_TUPLE):
                    return [name]
            case ast.FunctionDef(name=name) if name in inherited:
                return [name]
            case ast.keyword(arg=str(name)):
                return [name]
            case ast.ImportFrom(level=0, module=module):
                return [*module.split("."), *(alias.name for alias in node.names)]
            case ast.Import():
                return [part for alias in node.names for part in alias.name.split(".")]
            case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.]*[^\W_]", text) and text not in classes:
                return text.split(".")
        return []

    def visit(node, inherited, function):
        if isinstance(node, ast.ClassDef):
            inherited = _inherited(classes[node.name]) if node.name in classes else set()
        yield from (Use(file, name, node, function) for name in names(node, inherited) if re.match(r"_[^_]", name))
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.JoinedStr) and isinstance(child, ast.Constant) and "." not in child.value):
                yield from visit(child, inherited, node if isinstance(node, ast.FunctionDef) else function)

    return list(visit(tree, set(), None))


@cache
def all_uses():
    found = []
    for path in sorted([*ROOT.glob("sharders/**/*.py"), *ROOT.glob("kernels/**/*.py")]):
        file = path.relative_to(ROOT)
        module = sys.modules.get(".".join(("shardwright", *file.with_suffix("").parts)))
        found += uses_in(file.as_posix(), path.read_text(), vars(module) if module else {})
    return found
