"""Names for the weights in a Keras file by which another framework's model can find them.

The file lists layers by class and weights by number. It also notes each layer's name.
"""

import collections
from collections.abc import Mapping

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
