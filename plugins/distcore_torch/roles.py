"""Parameters and modules on devices. PyTorch has one CPU device, however many names a cluster gives it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from distcore import ArgumentError
from distcore.backend.roles import Roles, Variable
from distcore.cluster import DeviceName
from distcore.tensors import nest
from distcore_torch.backend import TorchBackend
from distcore_torch.models.structure import Model
from distcore_torch.servers.state import state_of

_HOOK = "distcore_device_hook"


class TorchRoles(Roles):
    backend: TorchBackend

    def variables(self, model: Any) -> list[Variable]:
        return [
            Variable(path, tuple(x.shape), str(x.dtype).removeprefix("torch."), x.element_size(), x)
            for path, x in state_of(self._parts(model)).items()
        ]

    def device_of(self, variable: Variable) -> DeviceName:
        if self.backend.ops.is_global(variable.native):
            raise ArgumentError(f"{variable.path} is on several devices. Ask rt.spec_of for its layout.")
        for name, device in self.devices().items():
            if device == variable.native.device:
                return name
        raise ArgumentError(
            f"{variable.path} is on {variable.native.device}, which is not one of this process's devices. "
            "Build the model on the CPU."
        )

    def move(self, model: Any, devices: Mapping[str, torch.device]) -> Any:
        parts = self._parts(model)
        state = state_of(parts)
        targets = {id(state[path]): device for path, device in devices.items()}
        tensors = list(state.values())
        if len(devices) == len(state) and len(set(devices.values())) == 1:
            tensors += parts.buffers().values()  # Caches go along with a whole model.
            targets = dict.fromkeys(map(id, tensors), *set(devices.values()))
        for tensor in tensors:
            if tensor.device != (device := targets.get(id(tensor), tensor.device)):
                # The object stays, so optimizers and ties still hold it.
                tensor.grad = None
                tensor.data = tensor.data.to(device)
        return parts.value

    def compute_on(self, layer: Any, device: torch.device) -> None:
        if isinstance(layer, nn.Module):
            if earlier := vars(layer).get(_HOOK):
                earlier.remove()
            bring = functools.partial(_bring_inputs, device)
            vars(layer)[_HOOK] = layer.register_forward_pre_hook(bring, prepend=True, with_kwargs=True)

    def _parts(self, model: Any) -> Model:
        parts = Model(self.backend.ops, model, "place")
        parts.check_distributable()
        return parts


def _bring_inputs(device: torch.device, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A module's operations run where their operands are."""
    return nest.map_leaves(None, lambda x: x.to(device) if torch.is_tensor(x) else x, (args, kwargs))
