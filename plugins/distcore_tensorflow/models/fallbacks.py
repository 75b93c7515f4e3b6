"""What DTensor refuses still runs: a function op by op, and an op on replicated or on whole tensors."""

import contextlib
import re
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore import ShardingError, UnsupportedError
from distcore.backend import Patch, Placement
from distcore.tensors import totals
from distcore_tensorflow import _private, patches
from distcore_tensorflow.models import miscompiled
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.rows.tags import plain
from distcore_tensorflow.sharded.layouts import is_dtensor, layout_of, mesh_of, outside_graphs
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.sharded.programs import GlobalCode
from distcore_tensorflow.transport.comparing import is_same_everywhere

_COMPILERS_ERROR = re.compile(r"error: (?:loc\(.*?\): )?(.*)(?s:.*)(?:see current operation|dtensor/mlir)")
_ORDINARY_INPUT = re.compile(r"got a regular tensor for input (\d+)")
_RETRIED = (_ORDINARY_INPUT, _COMPILERS_ERROR)
_OP_BY_OP = "%s: DTensor cannot compile this tf.function, so it runs eagerly, which is slower. %s"


class _NotCompiled(UnsupportedError):
    """DTensor's compiler has refused a program, of which nothing has run."""

    reason: str


class Fallbacks:
    """All ranks compile the same programs, so they fall back together."""

    def __init__(self, comm: BatchComm, placement: Placement, placer: Placer) -> None:
        self._comm = comm
        self._placement = placement
        self._placer = placer
        self._eager: weakref.WeakSet[Any] = weakref.WeakSet()
        self._sound: weakref.WeakSet[Any] = weakref.WeakSet()

    def in_force(self) -> contextlib.AbstractContextManager[None]:
        """Return the scope in which ops and functions fall back, and Python can read a split tensor."""
        arounds: dict[Patch, Any] = {
            patches.REFUSING_AN_OP: _refuse_unless_retried,
            patches.RUNNING_AN_OP: self._run_op,
            patches.RUNNING_A_FUNCTION: self._run_function,
            patches.CALLING_A_FUNCTION: self._call_function,
            patches.EAGER_TENSOR["_numpy"]: self._values,
            patches.FORMATTING: _format,
        }
        return patches.wrapping(arounds)

    def ordinary(self, value: Any) -> Any:
        """Return the whole of an eager DTensor as an ordinary tensor, and anything else as it is."""
        if not isinstance(value, tf.Tensor) or (layout := layout_of(value)) is None:
            return value
        with outside_graphs(), _private.stop_recording(), tf.device(None):
            if layout.is_fully_replicated():
                return dtensor.unpack(value)[0]
            return tf.constant(self._placement.gather(value))

    def on_whole(
        self, run: Callable[[list[Any]], list[tf.Tensor]], inputs: list[Any], is_random: bool = False
    ) -> list[tf.Tensor]:
        """Run an op on the whole of its inputs, and replicate its results on their mesh."""
        grid = self._placer.grid_of(next(filter(None, map(mesh_of, inputs))))
        results = run(list(map(self.ordinary, inputs))) or []
        with plain():
            if is_random and grid.spans_job and self._comm.peers.size > 1:
                results = self._comm.peers.from_first(results, "random draw")
            return list(map(grid.replicate, results))

    def _values(self, original: Callable[[tf.Tensor], np.ndarray], tensor: tf.Tensor) -> np.ndarray:
        """Gather a split tensor that Python reads, but not while tracing, which one rank may do alone."""
        if not tf.executing_eagerly():
            return original(tensor)
        is_split = is_dtensor(tensor) and not layout_of(tensor).is_fully_replicated()  # type: ignore[union-attr]
        value = original(self.ordinary(tensor) if is_split else tensor)
        return totals.noted(value) if is_dtensor(tensor) else value

    def _run_op(
        self, run: Callable[..., Any], op: Any, /, num_outputs: int, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def retry(changed: list[Any]) -> Any:
            return self._run_op(run, op, num_outputs, changed, *args, **kwargs)

        try:
            return run(op, num_outputs, inputs, *args, **kwargs)
        except tf.errors.OpError as error:
            ordinary, uncompiled = (each.search(error.message) for each in _RETRIED)
            if not (ordinary or uncompiled) or not any(map(is_dtensor, inputs)):
                raise
            is_pure = isinstance(op, bytes) and _private.is_stateless_op(op.decode())
            if uncompiled and not is_pure:
                raise self._refusal(uncompiled[1]) from error
        if ordinary:
            return retry(self._replicating(int(ordinary[1]), list(inputs)))
        return self.on_whole(retry, list(inputs))

    def _replicating(self, index: int, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """Put one of an op's inputs, which is an ordinary tensor, on the mesh of the others."""
        tensor, grid = inputs[index], self._placer.grid_of(next(filter(None, map(mesh_of, inputs))))
        with _private.stop_recording(), tf.device(None):
            if grid.spans_job:  # It has the op's line, and would otherwise report the same difference later.
                self._comm.constants.compare()
            if grid.spans_job and not is_same_everywhere(self._comm.peers, [tensor.numpy()]):
                raise ShardingError(
                    f"An ordinary tensor of shape {tuple(tensor.shape)} meets a sharded one, but differs "
                    "between ranks. Pass a batch through rt.shard_batch, and draw random numbers with a seed."
                )
            inputs[index] = grid.replicate(tensor)
        return inputs

    def _run_function(self, run: Callable[..., Any], function: Any, /, *inputs: tf.Tensor) -> Any:
        if tf.executing_eagerly() and function not in self._sound and any(map(is_dtensor, inputs)):
            if reason := miscompiled.find(function):
                raise self._refusal(reason)
            self._sound.add(function)
        return run(function, *inputs)

    def _refusal(self, reason: str) -> _NotCompiled:
        refusal = _NotCompiled(
            f"{self._comm.line()}: DTensor cannot compile this for a plan that splits: {reason}. "
            "Run it eagerly, or put the tape and the call into one tf.function."
        )
        refusal.reason = reason
        return refusal

    def _call_function(self, call: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return call(function, *args, **kwargs)
        if function not in self._eager:
            try:
                return call(function, *args, **kwargs)
            except _NotCompiled as refusal:
                if isinstance(getattr(function.python_function, "__self__", None), GlobalCode):
                    raise  # Its tensors differ between devices in ways that eager ops would not see.
                self._comm.log_once(_OP_BY_OP, refusal.reason)
            self._eager.add(function)
        args, kwargs = tf.nest.map_structure(_converting(np.ndarray), (args, kwargs))
        return tf.nest.map_structure(_converting(tf.Variable), function.python_function(*args, **kwargs))


def _converting(kind: type) -> Callable[[Any], Any]:
    """`tf.function` makes tensors of the arrays that it takes, and of the variables that it returns."""
    return lambda value: tf.convert_to_tensor(value) if isinstance(value, kind) else value


def _format(original: Callable[..., str], tensor: tf.Tensor, spec: str) -> str:
    """Format a scalar, such as a loss, as a number. TensorFlow would format a DTensor's description."""
    is_number = tensor.shape.rank == 0 and mesh_of(tensor) is not None
    return format(tensor.numpy(), spec) if is_number else original(tensor, spec)


def _refuse_unless_retried(refuse: Callable[..., None], status: Any, name: Any) -> None:
    if not any(each.search(status.message) for each in _RETRIED):
        refuse(status, name)
