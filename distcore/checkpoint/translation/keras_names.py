"""Names and layouts for the weights in a Keras file, by which another framework's model can find them.

The file lists layers by class and weights by number. It also notes each layer's name.
"""

import collections
from collections.abc import Mapping

from distcore.backend.checkpoints import Cell, window
from distcore.checkpoint.state.meaning import Meaning
from distcore.checkpoint.state.values import join
from distcore.checkpoint.store import Reader

_VECTORS = {1: ("gamma",), 2: ("gamma", "beta"), 4: ("gamma", "beta", "moving_mean", "moving_variance")}
_KERNELS = {1: ("kernel",), 2: ("kernel", "bias")}


def usual_names(reader: Reader) -> dict[str, str]:
    """Return names, by key, for the weights of layers that look like standard ones."""
    layers = collections.defaultdict(list)
    for key in reader.tensors:
        layers[key.rpartition(".vars.")[0]].append(key)
    found: dict[str, str] = {}
    for layer, own in layers.items():
        keys = [f"{layer}.vars.{number}" for number in range(len(own))]
        if set(keys) == set(own):
            kinds = _KERNELS if len(reader.tensors[keys[0]].shape) > 1 else _VECTORS
            path, names = _path(layer, reader.meaning), kinds.get(len(keys), ())
            found |= {key: join(path, name) for key, name in zip(keys, names, strict=False)}
    return found


def _path(layer: str, names: Mapping[str, str]) -> str:
    """Attributes stay. A member of ``layers``, and a projection of attention, goes by its name."""
    parts = layer.split(".")
    path: list[str] = []
    for depth, part in enumerate(parts):
        name = names.get(".".join(parts[: depth + 1]))
        if name and depth and parts[depth - 1] == "layers":
            path[-1] = name
        else:
            path.append(name if name and part.endswith("_dense") else part)
    return join(*path)


def layout_of(reader: Reader, key: str, target: Cell) -> Meaning | None:
    """Return what a saved tensor's dimensions mean, taking it to be of the target's kind of layer."""
    dims = target.dims or ()
    is_kernel = key.rpartition(".")[2] == "kernel" or reader.format == "Keras"
    if not is_kernel or dims.count("in") != 1 or dims.count("out") != 1:
        return None
    if target.flipped or target.transposed:
        return Meaning(dims=(*window(len(dims) - 2), "out", "in"), flipped=True)
    # Keras keeps a depthwise kernel by channel and multiplier, which together are the outputs.
    is_depthwise = len(dims) > 2 and target.get().shape[dims.index("in")] == 1
    return Meaning(dims=(*window(len(dims) - 2), "out" if is_depthwise else "in", "out"))
