"""Keeping the collectives of a `tf.function` in program order, and knowing when one is running."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from distcore import UnsupportedError
from distcore.backend import acts_for_owner, require_owner_thread
from distcore_tensorflow import _private, patches
from distcore_tensorflow.sharded.layouts import is_dtensor, runs_on_mesh

Collective = Callable[[], list[tf.Tensor]]


class Sequencer:
    """Runs the ops of one collective after those of the one before.

    TensorFlow orders the writes to a variable, across nested functions, branches and loops, and never prunes
    them. So each traced collective sits between two writes to a counter.

    The counter is odd while the engine waits, which lets the watchdog enforce the timeout. The ops' own
    `timeout_seconds` would leave a thread asleep for the whole timeout after every call.
    """

    def __init__(self) -> None:
        with tf.device("CPU:0"):
            self._traced_count = tf.Variable(0, dtype=tf.int64, trainable=False, name="distcore_order")
        self._eager: dict[int, object] = {}
        """Something new for each call, by the thread that is waiting in it in eager code."""
        # Some gradient graphs are built without TensorFlow's ordering, so each graph also has a chain.
        self._latest: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()

    def running(self) -> Hashable | None:
        """See `Backend.running_collective`."""
        count = int(self._traced_count.numpy())
        return count if count % 2 else next(iter(self._eager.copy().values()), None)

    def patching(self) -> contextlib.AbstractContextManager[None]:
        """Return the scope in which loops' gradients keep the order, and other threads stay out of it."""
        counter = self._traced_count.handle

        def loop_inputs(original: Callable[..., list[tf.Tensor]], *args: Any) -> list[tf.Tensor]:
            """They would have the counter from the loop's results, which TensorFlow takes for another one."""
            return [_private.before_loop(each, counter) for each in original(*args)]

        def run(original: Callable[..., Any], function: Any, /, *inputs: tf.Tensor) -> Any:
            """Whatever a function captures is among its inputs, also through the functions that it calls."""
            is_elsewhere = not acts_for_owner() and tf.executing_eagerly()
            if is_elsewhere and any(each is counter or is_dtensor(each) for each in inputs):
                require_owner_thread("A tf.function with collectives or sharded tensors")
            return original(function, *inputs)

        return patches.wrapping(
            {patches.FEEDING_A_LOOPS_GRADIENT: loop_inputs, patches.RUNNING_A_FUNCTION: run}
        )

    def run(self, collective: Collective, inputs: Sequence[tf.Tensor], *, timed: bool) -> list[tf.Tensor]:
        """Run or trace a collective. Without `timed`, it has to keep the timeout itself."""
        if not tf.executing_eagerly():
            return self._trace(collective, inputs, int(timed))
        if timed:
            self._eager[threading.get_ident()] = object()
        try:
            return collective()
        finally:
            self._eager.pop(threading.get_ident(), None)

    def _trace(self, collective: Collective, inputs: Sequence[tf.Tensor], waiting: int) -> list[tf.Tensor]:
        if _private.in_xla():
            raise UnsupportedError(
                "XLA cannot compile collectives between processes, which include the gradients of a "
                "distributed model. Drop jit_compile=True here, or move it to a function that has none."
            )
        graph = tf.compat.v1.get_default_graph()
        counter = _private.as_in_forward_pass(graph, self._traced_count.handle)
        if runs_on_mesh(graph):
            raise UnsupportedError(
                "A tf.function that has sharded tensors cannot also run collectives between processes. "
                "Shard the value and use rt.manual, or make this call outside the function. A batch is "
                "sharded for the latest plan, so a model under another takes it only eagerly and in fit."
            )
        before = [graph.get_operation_by_name(self._latest[graph])] if graph in self._latest else []
        # The wait starts when the inputs are ready, however long they take to compute.
        with tf.control_dependencies([*before, *inputs]), tf.device("CPU:0"):
            # Rounding down forgets a collective that an error elsewhere in its function cancelled.
            count = tf.raw_ops.ReadVariableOp(resource=counter, dtype=tf.int64)
            entered = tf.raw_ops.AssignVariableOp(resource=counter, value=count // 2 * 2 + (2 + waiting))
        with tf.control_dependencies([entered]):
            results = collective()
        with tf.control_dependencies(results), tf.device("CPU:0"):
            left = tf.raw_ops.AssignAddVariableOp(resource=counter, value=tf.constant(waiting, tf.int64))
        self._latest[graph] = left.name
        with tf.control_dependencies([left]):
            return [tf.identity(result) for result in results]
