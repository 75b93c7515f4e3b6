"""What DTensor cannot compile still runs: a function op by op, and an op on whole tensors."""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore import ShardingError, UnsupportedError
from distcore.backend import Placement
from distcore.sharding import ShardingSpec
from distcore_tensorflow import _private, patches
from distcore_tensorflow.models import miscompiled
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.rows.tags import plain
from distcore_tensorflow.sharded.layouts import is_dtensor, layout_of, mesh_of, outside_graphs
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.sharded.programs import GlobalCode
from distcore_tensorflow.transport.comparing import is_same_everywhere

_COMPILERS_ERROR = re.compile(r"error: (?:loc\(.*?\): )?(.*)(?s:.*)(?:see current operation|dtensor/mlir)")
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

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Return the scope in which ops and functions fall back, and Python can read a split tensor."""
        with (
            patches.REFUSING_AN_OP.wrapping(_refuse_unless_uncompiled),
            patches.RUNNING_AN_OP.wrapping(self._run_op),
            patches.RUNNING_A_FUNCTION.wrapping(self._run_function),
            patches.CALLING_A_FUNCTION.wrapping(self._call_function),
            patches.EAGER_TENSOR["_numpy"].wrapping(self._values),
        ):
            yield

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
            whole = ShardingSpec.replicated(grid.mesh)
            return [grid.pack(dict.fromkeys(grid.local_ids, result), whole) for result in results]

    def _values(self, original: Callable[[tf.Tensor], np.ndarray], tensor: tf.Tensor) -> np.ndarray:
        """Gather a split tensor that Python reads, but not while tracing, which one rank may do alone."""
        if not tf.executing_eagerly():
            return original(tensor)
        is_split = is_dtensor(tensor) and not layout_of(tensor).is_fully_replicated()  # type: ignore[union-attr]
        return original(self.ordinary(tensor) if is_split else tensor)

    def _run_op(
        self, run: Callable[..., Any], op: Any, /, num_outputs: int, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return run(op, num_outputs, inputs, *args, **kwargs)
        except tf.errors.OpError as error:
            if not (found := _COMPILERS_ERROR.search(error.message)) or not any(map(is_dtensor, inputs)):
                raise
            if not (isinstance(op, bytes) and _private.is_stateless_op(op.decode())):
                raise self._refusal(found[1]) from error
        return self.on_whole(lambda whole: run(op, num_outputs, whole, *args, **kwargs), list(inputs))

    def _run_function(self, run: Callable[..., Any], function: Any, /, *inputs: tf.Tensor) -> Any:
        if tf.executing_eagerly() and function not in self._sound and any(map(is_dtensor, inputs)):
            if reason := miscompiled.find(function):
                raise self._refusal(reason)
            self._compare_ordinary_variables(function, inputs)
            self._sound.add(function)
        return run(function, *inputs)

    def _compare_ordinary_variables(self, function: Any, inputs: tuple[tf.Tensor, ...]) -> None:
        """DTensor assumes that the ordinary variables that a step reads are the same on all ranks."""
        peers, written = self._comm.peers, _private.written_inputs(function)
        read = [each for i, each in enumerate(inputs) if each.dtype == tf.resource and i not in written]
        kinds = [(handle, _private.dtype_behind(handle)) for handle in read if not is_dtensor(handle)]
        floats = [(handle, dtype) for handle, dtype in kinds if dtype and dtype.is_floating]
        if not floats or not self._placer.grid_of(mesh_of(next(filter(is_dtensor, inputs)))).spans_job:
            return
        with _private.stop_recording(), plain():
            values = [tf.raw_ops.ReadVariableOp(resource=h, dtype=dtype).numpy() for h, dtype in floats]
            if not is_same_everywhere(peers, values):
                raise ShardingError(
                    f"{self._comm.line()}: This function has sharded tensors, and reads an ordinary "
                    "variable that differs between ranks. Pass the variable or its model to rt.distribute."
                )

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


def _refuse_unless_uncompiled(refuse: Callable[..., None], status: Any, name: Any) -> None:
    if not _COMPILERS_ERROR.search(status.message):
        refuse(status, name)
