"""What a model is made of, be it a Keras layer, a module or a variable."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distcore import ArgumentError
from distcore.tensors import TensorOps, nest
from distcore_keras import Layer
from distcore_keras.layers import forget_steps
from distcore_keras.parameters import Structure
from distcore_tensorflow import _private
from distcore_tensorflow.tensors import VARIABLES

STRUCTURE = Structure(tf.Module, tf.Variable, _private.attributes_of)
MODELS = STRUCTURE.models


def as_source(ops: TensorOps, tree: Any, leaf: Any, caller: str) -> Any:
    """Return a leaf of the nest that `caller` was given as a model: a model, a variable or a tensor."""
    if isinstance(leaf, MODELS) or ops.is_tensor(leaf):
        return leaf
    if isinstance(leaf, np.ndarray | np.generic):
        return ops.from_numpy(np.asarray(leaf))
    raise ArgumentError(
        f"{caller}: model{nest.path_of(ops, tree, leaf)} is a {type(leaf).__name__}. "
        "Pass a Keras model, a tf.Module, or a nest of variables or tensors."
    )


def parts_of(model: Any) -> list[Any]:
    """Return the Keras layers and the variables that make up a layer, a module or a variable."""
    is_plain_module = isinstance(model, tf.Module) and not isinstance(model, Layer)
    return _private.members(model, (Layer, *VARIABLES)) if is_plain_module else [model]


def trainable_in(models: Sequence[Any]) -> list[Any]:
    """Return each trainable variable once, in the order that an optimizer is built in."""
    found = (v for each in models for v in (each.trainable_variables if isinstance(each, MODELS) else [each]))
    return list({id(variable): variable for variable in found if variable.trainable}.values())


def forget_traces(model: Any) -> None:
    """Have a model's own functions traced anew, since they hold its variables' old storage."""
    for module in STRUCTURE.modules_in(model):
        for name, member in inspect.getmembers_static(module):
            if isinstance(member, tf.types.experimental.PolymorphicFunction):
                _private.forget_traces(getattr(module, name))
        forget_steps(module)
