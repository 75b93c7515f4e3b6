"""Arrays and NNX layers on devices. JAX has no engine for parameter servers."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from distcore import ArgumentError
from distcore.backend.roles import Roles, Variable
from distcore.cluster import DeviceName
from distcore.tensors import Tensor
from distcore_jax.models import parameters, trees
from distcore_jax.models.structure import is_array, is_object


class JaxRoles(Roles):
    def variables(self, model: Any) -> list[Variable]:
        described = [(parameter, entries[0].value) for parameter, entries in parameters.describe(model)]
        return [Variable(each.path, each.shape, each.dtype, x.dtype.itemsize, x) for each, x in described]

    def device_of(self, variable: Variable) -> DeviceName:
        value = variable.native
        if is_array(value) and not isinstance(value, jax.Array):
            return DeviceName(type="CPU", index=0)
        if not isinstance(value, jax.Array) or len(value.devices()) > 1:
            raise ArgumentError(f"{variable.path} is on several devices. Ask rt.spec_of for its layout.")
        return _name(*value.devices())

    def move(self, model: Any, devices: Mapping[str, jax.Device]) -> Any:
        described = [each for each in parameters.describe(model) if each[0].path in devices]
        targets = {entries[0].path: devices[parameter.path] for parameter, entries in described}

        def put(entry: trees.Entry) -> Any:
            if entry.path not in targets:
                return entry.leaf
            moved = jax.device_put(entry.value, targets[entry.path])
            if not trees.is_variable(entry.leaf):
                return moved
            entry.leaf.set_raw_value(moved)
            return entry.leaf

        return trees.replace(model, put)

    def transfer(self, tensor: Tensor, device: jax.Device) -> Tensor:
        """Also takes a traced array, which has no device to compare, and commits one that is there."""
        return jax.device_put(tensor, device)

    def compute_on(self, layer: Any, device: jax.Device) -> None:
        if is_object(layer) and callable(layer):
            Roles.route_calls(layer, _call_on, device)


def _name(device: jax.Device) -> DeviceName:
    peers = jax.local_devices(backend=device.platform)
    return DeviceName(type=device.platform.upper(), index=peers.index(device))


def _call_on(device: jax.Device, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a layer on a device by moving its arguments there, since JAX computes where operands are."""

    def bring(leaf: Any) -> Any:
        return jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf

    # Other NNX objects, such as a source of random keys, must stay the caller's.
    args, kwargs = jax.tree.map(bring, (args, kwargs), is_leaf=lambda x: is_object(x) or trees.is_variable(x))
    return call(*args, **kwargs)
