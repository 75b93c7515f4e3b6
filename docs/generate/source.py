"""Reading definitions from the source, so that no framework is needed and no Python version shows through."""

import ast
import functools
import itertools
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Definition(NamedTuple):
    module: str
    name: str
    node: ast.stmt
    doc: str


@functools.cache
def parse(module):
    """Return a module of this project, or None for any other."""
    paths = [folder.joinpath(*module.split(".")) for folder in (ROOT, ROOT / "plugins")]
    files = [file for path in paths for file in (path / "__init__.py", path.with_suffix(".py"))]
    return next((ast.parse(file.read_bytes()) for file in files if file.is_file()), None)


def defined(module, body):
    """Return what some statements define, by name. A string below an assignment is its docstring."""
    found = {}
    for node, following in itertools.pairwise([*body, None]):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            found[node.name] = Definition(module, node.name, node, ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            has_doc = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                name = ast.unparse(target)
                found[name] = Definition(module, name, node, following.value.value if has_doc else "")
    return found


@functools.cache
def find(module, name):
    """Follow imports to the definition of a name. A submodule, or a name from elsewhere, gives None."""
    if (tree := parse(module)) is None:
        return None
    if own := defined(module, tree.body).get(name):
        return own
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name and node.module != module:
                return find(node.module, alias.name)
    return None


def public_names(module):
    return ast.literal_eval(find(module, "__all__").node.value)


def members(cls):
    return defined(cls.module, cls.node.body)


def lineage(cls):
    """Return a class and its ancestors within this project, nearest first."""
    found = (find(cls.module, ast.unparse(base)) for base in cls.node.bases)
    bases = [base for base in found if base and isinstance(base.node, ast.ClassDef)]
    return [cls, *(ancestor for base in bases for ancestor in lineage(base))]


def decorators(node):
    return [ast.unparse(each) for each in getattr(node, "decorator_list", ())]
