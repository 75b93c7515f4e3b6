"""Keeps import circles out of the core and the plugins."""

import graphlib
from pathlib import Path

import grimp
import pytest

PLUGINS = Path(__file__).parents[1] / "plugins"
ALLOWED = {
    # grimp does not see C extensions, and takes an import of one for an import of its package.
    ("distcore.tensors.buffers", "distcore.tensors"),
    ("distcore.comm.shm.memory", "distcore.comm.shm"),
}


@pytest.mark.parametrize(
    "package", ["distcore", *sorted(path.parent.name for path in PLUGINS.glob("*/__init__.py"))]
)
def test_a_package_has_no_import_circle(package):
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    for importer, imported in ALLOWED:
        imports.get(importer, set()).discard(imported)
    graphlib.TopologicalSorter(imports).prepare()  # Its error lists the modules of a circle.
