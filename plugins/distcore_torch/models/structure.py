"""What counts as a model: a module, or a nest of tensors and modules."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from distcore import ArgumentError
from distcore.tensors import TensorOps, nest
from distcore_torch import _private
from distcore_torch.models.retired import Retired, successor_of


def differentiable(tensor: torch.Tensor) -> bool:
    """Whether a tensor of this type can have a gradient."""
    return bool(tensor.is_floating_point() or tensor.is_complex())


def check_values(tensors: Mapping[str, torch.Tensor]) -> None:
    """Refuse tensors that have no values to copy between ranks."""
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ArgumentError(
                f"distribute: {name} has no values yet. Run a lazy module once, or give a meta module "
                "memory with to_empty, before distributing it."
            )


def callable_in(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Return the modules, with each that only holds others replaced by those."""
    found: list[torch.nn.Module] = []
    for module in modules:
        is_script = isinstance(module, torch.jit.ScriptModule)
        has_forward = is_script or type(module).forward is not torch.nn.Module.forward
        found += [module] if has_forward else callable_in(module.children())
    return list(dict.fromkeys(found))


class Model:
    """The leaves of a model, with NumPy arrays turned into tensors."""

    def __init__(self, ops: TensorOps, model: Any, caller: str) -> None:
        self._ops = ops
        leaves, self._rebuild = [model], lambda values: values[0]
        if not isinstance(model, torch.nn.Module):
            leaves, self._rebuild = nest.flatten(ops, model)
        self._leaves = [
            ops.from_host(leaf, f"{caller}: an array of the model")
            if isinstance(leaf, np.ndarray | np.generic)
            else successor_of(leaf)
            for leaf in leaves
        ]
        if not any(isinstance(leaf, torch.Tensor | torch.nn.Module) for leaf in self._leaves):
            raise ArgumentError(
                f"{caller}: the model is a {type(model).__name__} with no tensors. "
                "Pass a torch.nn.Module, or tensors in dicts, lists and tuples."
            )

    @property
    def value(self) -> Any:
        """The model in the form in which it came."""
        return self._rebuild(self._leaves)

    def check_distributable(self) -> None:
        """Refuse a model whose values cannot be copied between ranks, or that has a reducer already.

        A parameter that it shares with a model that has been sharded since becomes the sharded one.
        """
        for leaf in self._leaves:
            modules = list(leaf.modules()) if isinstance(leaf, torch.nn.Module) else []
            if any(isinstance(module, torch.nn.parallel.DistributedDataParallel) for module in modules):
                raise ArgumentError(
                    "distribute: DistributedDataParallel already reduces this model's gradients. "
                    "Pass the module without it, or use distcore_torch.ddp.register_comm_hook."
                )
            for table in map(_private.parameter_table, modules):
                for name, parameter in list(table.items()):
                    if type(parameter) is Retired:
                        table[name] = successor_of(parameter)
        check_values(self.state())

    def move(self, device: torch.device) -> None:
        """Move the model. Parameters stay the same objects, so optimizers still hold them."""
        for leaf in self._leaves:
            if isinstance(leaf, torch.nn.Module):
                if any(tensor.device != device for tensor in (*leaf.parameters(), *leaf.buffers())):
                    leaf.to(device)
            elif isinstance(leaf, torch.Tensor) and leaf.device != device:
                leaf.data = leaf.data.to(device)

    def require_gradients(self, *, in_place: bool) -> None:
        """Make float tensors into autograd leaves that require gradients. A frozen Parameter stays frozen."""
        made: dict[int, torch.Tensor] = {}
        for leaf in self._leaves:
            if isinstance(leaf, torch.Tensor) and not isinstance(leaf, torch.nn.Parameter):
                keep = leaf.is_leaf and (in_place or leaf.requires_grad)
                if differentiable(leaf) and id(leaf) not in made:
                    made[id(leaf)] = (leaf if keep else leaf.detach()).requires_grad_()
        self._leaves = [made.get(id(leaf), leaf) for leaf in self._leaves]

    def modules(self) -> list[torch.nn.Module]:
        """Return the leaves that are modules."""
        return [leaf for leaf in self._leaves if isinstance(leaf, torch.nn.Module)]

    def by_path(self) -> dict[str, Any]:
        """Return the leaves by their dotted paths. That of a lone module is empty."""
        value = self.value
        paths = [""] if isinstance(value, torch.nn.Module) else nest.dotted_paths(self._ops, value)
        return dict(zip(paths, self._leaves, strict=True))

    def buffers(self) -> dict[str, torch.Tensor]:
        """Return the modules' buffers by path."""
        modules = {path: leaf for path, leaf in self.by_path().items() if isinstance(leaf, torch.nn.Module)}
        return {name: b for path, module in modules.items() for name, b in module.named_buffers(path)}

    def parameters(self) -> list[torch.Tensor]:
        """Return each parameter once."""
        found = {}
        for leaf in self._leaves:
            if isinstance(leaf, torch.nn.Module):
                found.update({id(parameter): parameter for parameter in leaf.parameters()})
            elif isinstance(leaf, torch.Tensor):
                found[id(leaf)] = leaf
        return list(found.values())

    def state(self) -> dict[str, torch.Tensor]:
        """Return the parameters and buffers, under names for error messages."""
        found = {}
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf, torch.nn.Module):
                suffix = f" of leaf {index}" if len(self._leaves) > 1 else ""
                found.update(
                    {name + suffix: t for name, t in (*leaf.named_parameters(), *leaf.named_buffers())}
                )
            elif isinstance(leaf, torch.Tensor):
                found[f"leaf {index}"] = leaf
        return found

    def gradients(self) -> Any:
        """Return the gradients in the model's form, with a dict by parameter name for each module."""
        return self._rebuild([_gradients(leaf) for leaf in self._leaves])

    def set_gradients(self, gradients: Any) -> None:
        """Store gradients that have the form of `gradients`."""
        pairs = [(self.value, gradients)]
        while pairs:
            node, given = pairs.pop()
            if isinstance(node, torch.nn.Module):
                pairs += [(p, given[name]) for name, p in node.named_parameters() if name in given]
            elif isinstance(node, torch.Tensor):
                if node.requires_grad and node.is_leaf:
                    node.grad = given
            elif (ours := nest.open_node(self._ops, node)) and (theirs := nest.open_node(self._ops, given)):
                pairs += zip(ours[0], theirs[0], strict=True)


def _gradients(leaf: Any) -> Any:
    if isinstance(leaf, torch.nn.Module):
        return {name: p.grad for name, p in leaf.named_parameters() if p.requires_grad}
    return leaf.grad if isinstance(leaf, torch.Tensor) and leaf.requires_grad else None


def is_scattered(parameter: torch.Tensor) -> bool:
    """Whether a reduce-scatter averages the parameter's gradient."""
    return bool(getattr(parameter, "is_scattered", False))
