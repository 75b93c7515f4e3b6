"""Keeping a Keras optimizer's state split like the parameters, whenever the optimizer is made."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distcore_keras import storage
from distcore_keras.optimizers import around_updates, creating_slots, owned_slots
from distcore_tensorflow.models.sharded_parameter import ParameterLayout, adopt, is_sharded, updating

Adopt = Callable[[Sequence[tuple[Any, ParameterLayout]]], None]
"""Shards variables, with rank 0's values."""


def state_layouts(optimizer: Any, example: ParameterLayout) -> list[tuple[Any, ParameterLayout]]:
    """Pair each variable with its parameter's layout if it is a slot, and else replicate it."""
    owners = {
        id(slot): storage(owner).layouts
        for slot, owner in owned_slots(optimizer)
        if is_sharded(owner) and slot.shape == owner.shape
    }
    return [(v, owners.get(id(v)) or example.whole(tuple(v.shape))) for v in optimizer.variables]


@contextlib.contextmanager
def following_parameters(adopt_all: Adopt) -> Iterator[None]:
    """Have every optimizer that meets a sharded variable shard its own."""

    def prepare(optimizer: Any, variables: list[Any]) -> contextlib.AbstractContextManager[None]:
        if (example := next(filter(is_sharded, variables), None)) is None:
            return contextlib.nullcontext()
        if not optimizer.built or not all(map(is_sharded, optimizer.variables)):
            with tf.init_scope():
                if not optimizer.built:
                    optimizer.build(variables)
                adopt_all(state_layouts(optimizer, storage(example).layouts))
        return updating()

    with around_updates(prepare), creating_slots(is_sharded, _create_slot):
        yield


def _create_slot(parameter: Any, initial_value: Callable[[], np.ndarray], add: Callable[[], Any]) -> Any:
    with tf.init_scope():
        with tf.variable_creator_scope(_create_empty):
            slot = add()
        adopt(storage(slot), storage(parameter).layouts, initial_value())
    return slot


def _create_empty(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    return create(**options | {"initial_value": tf.zeros((), options["dtype"]), "shape": None})
