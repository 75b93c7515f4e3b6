"""No module of the core or of a plugin imports itself, however indirectly."""

import graphlib

import grimp
import pytest


@pytest.mark.parametrize("suffix", ["", "_numpy", "_torch", "_jax", "_tensorflow"])
def test_a_package_has_no_import_circle(suffix):
    graph = grimp.build_graph(f"distcore{suffix}", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    if not suffix:  # grimp does not see C extensions, and takes an import of one for that of its package.
        imports["distcore.tensors.results"].discard("distcore.tensors")
        imports["distcore.comm.shm.memory"].discard("distcore.comm.shm")
    graphlib.TopologicalSorter(imports).prepare()  # Its error lists the modules of a circle.
