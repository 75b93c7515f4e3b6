"""The layout of a layer's weight in another library's file, which says nothing about its layers.

The weight is taken to come from the same kind of layer as it is loaded into.
"""

from distcore.backend.checkpoints import Cell, window
from distcore.checkpoint.state.meaning import Meaning
from distcore.checkpoint.store import Reader


def layout_of(reader: Reader, key: str, target: Cell, backend: str) -> Meaning | None:
    """Return what a saved tensor's dimensions mean, if the file's framework and the target's layer tell."""
    last = key.rpartition(".")[2]
    framework = reader.framework or {"weight": "torch", "kernel": "jax"}.get(last)
    dims = target.dims or ()
    if framework in (None, backend) or dims.count("in") != 1 or dims.count("out") != 1:
        return None
    spatial, is_transposed = window(len(dims) - 2), target.flipped or target.transposed
    if framework == "torch":
        is_known = is_transposed and last == "weight"
        return Meaning(dims=("in", "out", *spatial), flipped=True) if is_known else None
    if last != "kernel" and reader.format != "Keras":
        return None
    if is_transposed and framework == "tensorflow":
        return Meaning(dims=(*spatial, "out", "in"), flipped=True)
    return Meaning(dims=(*spatial, "in", "out"))
