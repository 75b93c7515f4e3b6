"""Variables and layers on devices."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from distcore import ArgumentError
from distcore.backend import Backend
from distcore.backend.roles import Roles, Variable
from distcore.cluster import DeviceName, parse_device_string
from distcore.tensors import Tensor
from distcore_keras import Layer, storage
from distcore_keras.layers import layers_among
from distcore_keras.patches import BUILD, CALL, ObjectPatches
from distcore_tensorflow import _private
from distcore_tensorflow.models.redirected import rehouse
from distcore_tensorflow.models.structure import STRUCTURE, forget_traces
from distcore_tensorflow.tensors import VARIABLES


class TensorFlowRoles(Roles):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._placed_layers = ObjectPatches()

    def variables(self, model: Any) -> list[Variable]:
        found = []
        for variable, parameter, _ in STRUCTURE.describe(model):
            if not isinstance(variable, VARIABLES) or storage(variable) is None:
                raise ArgumentError(
                    f"{parameter.path or 'The model'} is not a variable with a value. Pass tf.Variables, or "
                    "a model that has been called once; rt.to_device moves tensors."
                )
            held = storage(variable)
            found.append(Variable(parameter.path, parameter.shape, parameter.dtype, held.dtype.size, held))
        # Keras's own order, which is that of creation, decides what a placer sees first.
        layers = layers_among(STRUCTURE.modules_in(model))
        listed = dict.fromkeys(id(storage(weight)) for layer in layers for weight in layer.weights)
        order = {key: position for position, key in enumerate(listed)}
        return sorted(found, key=lambda variable: order.get(id(variable.native), len(order)))

    def device_of(self, variable: Variable) -> DeviceName:
        if self.backend.ops.is_global(variable.native):
            raise ArgumentError(f"{variable.path} is on several devices. Ask rt.spec_of for its layout.")
        name = parse_device_string(variable.native.device)
        is_own = name.job == parse_device_string(tf.constant(0).device).job
        return DeviceName(type=name.type, index=name.index) if is_own else name

    def move(self, model: Any, devices: Mapping[str, str]) -> Any:
        for variable in self.variables(model):
            if variable.path in devices and not variable.native.device.endswith(devices[variable.path]):
                rehouse(variable.native, devices[variable.path])
        forget_traces(model)
        return model

    def transfer(self, tensor: Tensor, device: str) -> Tensor:
        """Always copies, since a server's device may have the same type and index as the one asked for."""
        with tf.device(device):
            return tf.identity(tensor)

    def compute_on(self, layer: Any, device: str) -> None:
        if isinstance(layer, Layer):
            self._placed_layers.restore(layer)
            # Building too, so that the variables of a layer that has none yet are made there.
            for patch in (CALL, *BUILD):
                self._placed_layers.wrap(layer, patch, functools.partial(_call_on, device))
        elif isinstance(layer, tf.Module) and callable(layer):
            Roles.route_calls(layer, _call_on, device)


def _call_on(device: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with tf.device(device):
        return _private.with_autograph(call)(*args, **kwargs)
