"""Keeping other threads out of compiled code that communicates.

Whatever a `tf.function` captures is among its inputs, also through the functions that it calls. So one that
communicates takes a DTensor or the sequencer's counter.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from distcore.backend import acts_for_owner, require_owner_thread
from distcore_tensorflow import patches
from distcore_tensorflow.sharded.layouts import is_dtensor
from distcore_tensorflow.transport.ordering import Sequencer


def only_on_owner_thread(sequencer: Sequencer) -> contextlib.AbstractContextManager[None]:
    """Return a scope in which only the owner thread may run such a function."""

    def communicates(inputs: tuple[tf.Tensor, ...]) -> bool:
        return tf.executing_eagerly() and any(sequencer.owns(each) or is_dtensor(each) for each in inputs)

    def guard(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(function: Any, *inputs: tf.Tensor) -> Any:
            if not acts_for_owner() and communicates(inputs):
                require_owner_thread("A tf.function with collectives or sharded tensors")
            return original(function, *inputs)

        return run

    return patches.RUNNING_A_FUNCTION.installed(guard)
