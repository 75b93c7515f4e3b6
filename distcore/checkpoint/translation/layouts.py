"""The layout of a weight in a Keras file, which is taken to be of the kind of layer that it goes into."""

from distcore.backend.checkpoints import Cell, window
from distcore.checkpoint.state.meaning import Meaning
from distcore.checkpoint.store import Reader


def layout_of(reader: Reader, key: str, target: Cell) -> Meaning | None:
    """Return what a saved tensor's dimensions mean, if the target's layer tells."""
    dims = target.dims or ()
    is_kernel = key.rpartition(".")[2] == "kernel" or reader.format == "Keras"
    if not is_kernel or dims.count("in") != 1 or dims.count("out") != 1:
        return None
    if target.flipped or target.transposed:
        return Meaning(dims=(*window(len(dims) - 2), "out", "in"), flipped=True)
    return Meaning(dims=(*window(len(dims) - 2), "in", "out"))
