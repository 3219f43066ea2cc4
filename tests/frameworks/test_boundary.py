"""Only `_frameworks` may use another library's private names, its stack frames, or patch it."""

import ast
import re

import pytest
from support import ROOT

SOURCE = ROOT / "src" / "seqbatch"
PRIVATE = re.compile(r"_[A-Za-z]\w*")
OF_NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}  # these are public
OF_FRAMES = {"currentframe", "_getframe", "f_back", "f_locals", "f_globals", "extract_stack"}
BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}


def own_names(trees):
    """Each private name that we define: on `self`, in a class's body, or in a module."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= {node.attr} if root_of(node) == "self" else set()
    return names | OF_NAMED_TUPLES


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", None)


def imports_of(tree):
    """The full path of each name that is imported from another library."""
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {one.asname or one.name.split(".")[0]: prefix + one.name for one in node.names}
    return {name: path for name, path in found.items() if not path.startswith("seqbatch")}


def strays(tree, ours):
    imported = imports_of(tree)
    found = [path for path in imported.values() if any(map(PRIVATE.fullmatch, path.split(".")))]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner, name, is_written = node.value, node.attr, isinstance(node.ctx, ast.Store)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in BY_NAME:
            owner, name = node.args[0], getattr(node.args[1], "value", None)
            is_written = node.func.id == "setattr"
        else:
            continue
        is_theirs = root_of(owner) in imported
        is_private = isinstance(name, str) and PRIVATE.fullmatch(name)
        is_patch = is_written and is_theirs and root_of(owner) not in ("sys", "warnings")
        if name in OF_FRAMES or is_patch or (is_private and (is_theirs or name not in ours)):
            found.append(ast.unparse(node))
    return found


def test_the_rest_of_the_source_keeps_to_public_names():
    paths = [path for path in SOURCE.rglob("*.py") if "_frameworks" not in path.parts]
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}
    ours = own_names(trees.values())
    del trees[SOURCE / "_base" / "messages.py"]  # its frames only choose the line of a warning
    found = {path.name: strays(tree, ours) for path, tree in trees.items()}
    assert {name: some for name, some in found.items() if some} == {}


@pytest.mark.parametrize(
    "code",
    [
        "dataset._indices",
        "getattr(dataset, '_indices', None)",
        "from torch._C import Graph",
        "import torch; torch._ours",
        "import inspect; inspect.currentframe()",
        "import torch; torch.nn.LSTM.forward = None",
        "from torch import nn; setattr(nn, name, None)",
    ],
)
def test_each_kind_of_stray_is_found(code):
    assert strays(ast.parse(code), {"_ours"})
