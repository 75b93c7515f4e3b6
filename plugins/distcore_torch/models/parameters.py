"""A model's parameters, described for plans."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import nn

from distcore.backend import Parameter, Use, head_size_of, projection_role, use_by_name
from distcore_torch import _private
from distcore_torch.memory import dtype_name

TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@attrs.frozen(eq=False)
class ParameterRef:
    """One parameter, and where the model keeps it."""

    tensor: torch.Tensor
    description: Parameter
    owners: tuple[tuple[nn.Module, str], ...]
    """Each module that has it, and under which name. A bare tensor in a nest has none."""

    @property
    def path(self) -> str:
        return self.description.path


def describe(leaves: Mapping[str, Any]) -> list[ParameterRef]:
    """Return each parameter once, given a model's modules and bare tensors by path."""
    found: dict[int, ParameterRef] = {}
    for tensor, uses, head, owners in _appearances(leaves):
        if known := found.get(id(tensor)):
            uses, head = known.description.uses + uses, known.description.head or head
            owners = tuple(dict.fromkeys(known.owners + owners))
        dtype = dtype_name(tensor)
        trainable = tensor.requires_grad if isinstance(tensor, nn.Parameter) else tensor.is_floating_point()
        found[id(tensor)] = ParameterRef(
            tensor, Parameter(tuple(tensor.shape), dtype, uses, trainable, head), owners
        )
    return list(found.values())


def _appearances(leaves: Mapping[str, Any]) -> Iterator[tuple[Any, tuple[Use, ...], Any, tuple[Any, ...]]]:
    for prefix, leaf in leaves.items():
        if isinstance(leaf, torch.Tensor):
            layer, _, name = prefix.rpartition(".")
            yield leaf, (use_by_name(layer, name, leaf.shape, weight_is_out_first=True),), None, ()
        elif isinstance(leaf, nn.Module):
            modules = {
                _private.plain_path(path): module
                for path, module in leaf.named_modules(prefix=prefix, remove_duplicate=False)
            }
            for layer, module in modules.items():
                parent = modules.get(layer.rpartition(".")[0])
                for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
                    yield tensor, *_uses(parent, module, layer, name, tensor.shape), ((module, name),)


def _uses(
    parent: nn.Module | None, module: nn.Module, layer: str, name: str, shape: torch.Size
) -> tuple[tuple[Use, ...], tuple[int, int] | None]:
    """Return how a layer uses a parameter, and where attention heads run through it."""
    if isinstance(module, nn.MultiheadAttention) and "_proj_" in name:
        projection, _, kind = name.rpartition("_")
        dims = {"in_dim": 1 if kind == "weight" else None, "out_dim": 0}
        alone = Use(f"{layer}.{projection}".removeprefix("."), kind, **dims)
        return (Use(layer, name, **dims), alone), (0, module.head_dim)
    use = _use(module, layer, name, shape)
    if isinstance(parent, nn.MultiheadAttention) and name == "weight":
        owner, _, child = layer.rpartition(".")
        return (use, Use(owner, f"{child}.weight", out_dim=1)), (1, parent.head_dim)
    role = projection_role(layer)
    dim = use.out_dim if role == "out" else use.in_dim
    if role and dim is not None and (size := head_size_of(parent)) and shape[dim] % size == 0:
        return (use,), (dim, size)
    return (use,), None


def _use(module: nn.Module, layer: str, name: str, shape: torch.Size) -> Use:
    is_like_gpt2 = type(module).__name__.endswith("Conv1D")
    if name == "weight" and (dims := weight_dims(module) or (is_like_gpt2 and ("in", "out"))):
        return Use(layer, name, in_dim=dims.index("in"), out_dim=dims.index("out"))
    return use_by_name(layer, name, shape, weight_is_out_first=True)


def weight_dims(layer: nn.Module | None) -> Any:
    """Return the names of the first two dimensions of a layer's weight, or None if they are unknown."""
    if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "out", "in"
    is_gpt2_dense = type(layer).__name__ == "Conv1D"
    is_input_first = isinstance(layer, (nn.Embedding, nn.EmbeddingBag, *TRANSPOSED))
    return ("in", "out") if is_gpt2_dense or is_input_first else None
