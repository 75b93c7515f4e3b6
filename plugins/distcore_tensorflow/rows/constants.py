"""Checking that the ordinary tensors that meet a batch, such as a projection matrix, are alike on all ranks.

One rank may run or trace an op on its rows alone, so nothing is exchanged there. Each rank summarizes what
the lines of the program use, and ranks compare a digest of their summaries at a later collective.
"""

import collections
import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np
import tensorflow as tf

from distcore import ShardingError
from distcore.allreduce import Peers
from distcore.backend import acts_for_owner, project
from distcore_tensorflow import _private, _private_variables
from distcore_tensorflow.rows.tags import plain
from distcore_tensorflow.sharded.layouts import mesh_of
from distcore_tensorflow.transport.comparing import gather, sum_of_bits

_WIDTH = 1 << 12
_TOLERANCE = 1e-5
"""Ranks may round differently in what they compute from equal values."""
_MOST_USES = 1 << 13
"""Between two comparisons. Only a rank that works alone for long has more."""
_FROM_OUTSIDE = ("Collective", "EagerPyFunc", "IteratorGetNext", "PyFunc")
"""How the types of the ops begin whose results do not follow from their inputs."""


class _Use(NamedTuple):
    """The summary of a value that a line has used."""

    line: str
    key: int
    """Stands for the line and the kind of value, on all ranks."""
    projection: float
    norm: float


@attrs.define
class _Trace:
    """What a traced function uses beside a batch whenever it runs."""

    constants: list[_Use] = attrs.Factory(list)
    variables: list[tuple[tf.Tensor, str]] = attrs.Factory(list)
    """Their handles, each with its line."""
    arguments: dict[str, str] = attrs.Factory(dict)
    """The lines, by the names of the placeholders."""
    communicates: bool = False


class Constants:
    """What the lines of one runtime's program have used beside a batch since the last comparison."""

    def __init__(
        self, peers: Peers, is_replica: Callable[[tf.Tensor], bool], line: Callable[[], str]
    ) -> None:
        self._peers, self._is_replica, self._line = peers, is_replica, line
        self._clock = 0
        """Counts the collectives since then. Only what ranks have used at the same count is compared."""
        self._pending: collections.deque[tuple[int, _Use]] = collections.deque(maxlen=_MOST_USES)
        self._traces: weakref.WeakKeyDictionary[tf.Graph, _Trace] = weakref.WeakKeyDictionary()

    def note(self, tensor: Any) -> None:
        """Note a value without a tag that meets a batch."""
        if isinstance(tensor, tf.Tensor) and tf.executing_eagerly():
            self.note_value(tensor, self._line())
        elif isinstance(tensor, tf.Tensor):
            self._note_sources(tensor, None)

    def note_value(self, value: Any, line: str, kind: Any = None) -> None:
        """Note an array, an eager tensor or a variable's handle. Only those of one `kind` are compared."""
        self._pending.extend((self._clock, use) for use in summarize(value, line, kind))

    def before_collective(self, has_gradient: bool = False) -> None:
        """Compare now, unless gradients will follow, whose exchange carries the digest."""
        for trace in self._being_traced():
            trace.communicates = True
        if tf.executing_eagerly():
            self._clock += 1
            if not (has_gradient or _private.may_record()):
                self.compare()

    def note_call(self, graph: tf.Graph, inputs: list[tf.Tensor]) -> None:
        """Note what a traced function uses in this call, or in each call of the function being traced."""
        if (trace := self._traces.get(graph)) is None:
            return
        for inner, outer in zip(graph.inputs, inputs, strict=False):
            if inner.name in trace.arguments and outer.distcore_tag is None:
                note = self.note_value if tf.executing_eagerly() else self._note_sources
                note(outer, trace.arguments[inner.name])
        for caller in self._being_traced():
            caller.constants += trace.constants
            caller.variables += trace.variables
        if tf.executing_eagerly():
            self._pending.extend((self._clock, use) for use in trace.constants)
            for handle, line in trace.variables:
                self.note_value(handle, line)

    def after_call(self, graph: tf.Graph) -> None:
        """Count the call of a traced function as a collective, if it has one."""
        if graph in self._traces and self._traces[graph].communicates and acts_for_owner():
            self.before_collective()

    def digest(self) -> int:
        """Return 31 bits that are the same on all ranks if they have used exactly the same."""
        return zlib.crc32(self._table().tobytes()) >> 1

    def compare(self, digests_agree: bool | None = None) -> None:
        """Raise an error if ranks have used different values. The caller may have exchanged the digests."""
        with plain():
            if digests_agree is None:
                digests_agree = len({digest for (digest,) in gather(self._peers, [self.digest()])}) == 1
            table = self._table()
            lines = {} if digests_agree else {clock << 32 | use.key: use.line for clock, use in self._pending}
            self.forget()
            if digests_agree:
                return
            most = max(count for (count,) in gather(self._peers, [table.size]))
            bits = np.pad(table.ravel(), (0, most - table.size)).view(np.int64)
            tables = np.array(gather(self._peers, bits.tolist())).view(np.float64).reshape(-1, most // 3, 3)
        for key in np.unique(tables[..., 0][tables[..., 0] > 0]):
            first, *others = (found for table in tables if len(found := table[table[:, 0] == key, 1:]))
            if not all(_agree(first, other) for other in others):
                raise ShardingError(
                    f"{lines.get(int(key), self._line())}: a tensor, number or variable that meets the batch "
                    "here differs between ranks, so they do not compute one device's result. Seed it alike, "
                    "or use rt.broadcast or rt.distribute on it. Code that is meant for each rank's own rows "
                    "goes inside `with rt.per_rank():`."
                )

    def forget(self) -> None:
        """Drop what was used since the last comparison. All ranks do this together."""
        self._pending.clear()
        self._clock = 0

    def _table(self) -> np.ndarray:
        return np.array([(clock << 32 | use.key, use.projection, use.norm) for clock, use in self._pending])

    def _being_traced(self) -> list[_Trace]:
        return [self._traces.setdefault(graph, _Trace()) for graph in _private.graphs_being_traced()]

    def _note_sources(self, tensor: tf.Tensor, line: str | None) -> None:
        """Have the functions being traced note the constants, variables and arguments behind a tensor."""
        sources, traces = _sources(tensor), self._being_traced()
        # One rank may know a size that another traces, and so have other small integers.
        outermost = list(_private.graphs_being_traced())[-1:]
        knows_sizes = all(each.shape.is_fully_defined() for graph in outermost for each in graph.inputs)
        for source in sources:
            line = line or self._line()
            if source.dtype == tf.resource and not tf.is_symbolic_tensor(source):
                for trace in () if self._is_replica(source) else traces:
                    trace.variables.append((source, line))
            elif not tf.is_symbolic_tensor(source) or source.op.type == "Const":
                is_size = source.dtype.is_integer and source.shape.num_elements() <= 4
                uses = [] if is_size and not knows_sizes else summarize(source, line, is_size or None)
                for trace in traces:
                    trace.constants += uses
            elif source.op.type == "Placeholder":
                self._traces.setdefault(source.graph, _Trace()).arguments[source.name] = line
            elif source.dtype.is_numeric or source.dtype.is_bool:
                tf.numpy_function(functools.partial(self.note_value, line=line), [source], [])


def _sources(tensor: tf.Tensor) -> list[tf.Tensor]:
    """Follow a traced tensor back to where its values enter the function. Each source is found only once."""
    found, waiting = [], [tensor]
    while waiting:
        last = waiting.pop()
        if last.distcore_tag is not None or "distcore_noted" in vars(last):
            continue
        if not tf.is_symbolic_tensor(last):
            found.append(last)
            continue
        last.distcore_noted = True
        if last.op.type == "Placeholder":
            captured = [outer for outer, inner in getattr(last.graph, "captures", ()) if inner is last]
            waiting += captured
            found += [] if captured else [last]
        elif last.op.type == "Const" or last.op.type.startswith(_FROM_OUTSIDE):
            found.append(last)
        elif last.op.type == "IdentityN":  # A custom gradient passes its inputs through this op too.
            waiting.append(last.op.inputs[last.value_index])
        elif last.op.type not in ("Shape", "ShapeN", "Size"):
            waiting += last.op.inputs
    return found


def summarize(value: Any, line: str, kind: Any) -> list[_Use]:
    """Return the summary of the numbers in a value, unless it has none or is a DTensor."""
    values = _values(value) if isinstance(value, tf.Tensor) else np.asarray(value)
    if values is None or values.dtype.kind in "OSU":
        return []
    key = zlib.crc32(f"{line.rpartition('/')[2]} {values.dtype.num} {values.ndim} {kind}".encode()) | 1
    if values.dtype.kind in "biu":  # Nothing is rounded, so with a norm of 0 they have to be equal.
        return [_Use(line, key, zlib.crc32(values.tobytes()), 0)]
    return [_Use(line, key, *project(values))]


def _values(tensor: tf.Tensor) -> np.ndarray | None:
    """Return the numbers in a constant, an eager tensor, or the variable that has this handle."""
    if mesh_of(tensor) is not None:
        return None
    if tensor.dtype == tf.resource and (dtype := _private_variables.dtype_behind(tensor)):
        # It may be a lookup table, or a variable that its function has yet to initialize.
        with _private.stop_recording(), contextlib.suppress(tf.errors.OpError):
            tensor = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=dtype)
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        return None
    if tf.is_symbolic_tensor(tensor):
        return np.asarray(tf.get_static_value(tensor))
    if "GPU" in tensor.device and (size := tensor.shape.num_elements()) > _WIDTH and tf.executing_eagerly():
        with _private.stop_recording():
            is_exact = tensor.dtype.is_integer or tensor.dtype.is_bool
            flat = tf.reshape(tensor if is_exact else tf.cast(tensor, tf.float32), [-1])
            total = sum_of_bits(flat) if is_exact else tf.reduce_sum(flat)
            # Only a sample and the sum leave the GPU.
            tensor = tf.concat([tf.cast(flat[:: size // _WIDTH | 1], total.dtype), [total]], 0)
    return _private.alias(tensor)


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two ranks have used the same, or one has run the line more often and used all that too."""
    if len(first) == len(second):
        return bool((abs(first - second) <= _TOLERANCE * second[:, 1:]).all())
    first, second = np.unique(first, axis=0), np.unique(second, axis=0)
    matches = (abs(first[:, None] - second) <= _TOLERANCE * second[:, 1:]).all(-1)
    return bool(matches.any(0).all() or matches.any(1).all())
