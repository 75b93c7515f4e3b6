"""Checking that the ordinary tensors that meet a batch, such as a projection matrix, are alike on all ranks.

One rank may run or trace an op on its rows alone, so nothing is exchanged there. Each rank summarizes what a
line of the program uses in its first step, and ranks compare their summaries at a later collective.
"""

import collections
import contextlib
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from distcore import ShardingError
from distcore.allreduce import Peers
from distcore.backend import acts_for_owner
from distcore_tensorflow import _private
from distcore_tensorflow.rows.tags import plain, state
from distcore_tensorflow.sharded.layouts import mesh_of
from distcore_tensorflow.transport.comparing import gather

_SAMPLE = 1 << 14
_TOLERANCE = 1e-5
"""Ranks may round differently in what they compute from equal values."""
_MOST_USES = 256
"""Of one line, in a step that never ends."""
_QUIET = 2
"""After so many comparisons in a row with nothing to compare, eager collectives stop making them."""

_Summary = tuple[float, float]
"""A tensor's product with a fixed vector, and its norm."""


class Constants:
    """What the lines of one runtime's program have used beside a batch."""

    def __init__(
        self, peers: Peers, is_replica: Callable[[tf.Tensor], bool], line: Callable[[], str]
    ) -> None:
        self._peers, self._is_replica, self._line = peers, is_replica, line
        self.clock = 0
        """Counts the collectives on batches. Only what ranks have used at the same count is compared."""
        self.pending: dict[int, tuple[str, set[_Summary]]] = {}
        """A line with what it has used, under a key that is the same on all ranks."""
        self._first_steps: dict[str, tuple[object, int]] = {}
        self._quiet: collections.Counter[Any] = collections.Counter()
        self._compared_functions: weakref.WeakSet[Any] = weakref.WeakSet()

    def start_again(self) -> None:
        """Forget what lines have used, because a model has been distributed."""
        for record in (self.pending, self._first_steps, self._quiet):
            record.clear()

    def note(self, tensor: Any) -> None:
        """Note a value without a tag that meets a batch."""
        if not isinstance(tensor, tf.Tensor):
            return
        if not tf.executing_eagerly():
            return self._note_sources(tensor, None)
        first, uses = self._first_steps.get(line := self._line(), (state.step, 0))
        if first is state.step and uses < _MOST_USES:
            self._first_steps[line] = first, uses + 1
            self._summarize(tensor, line)

    def before_collective(self, kind: Any) -> None:
        """Compare at the first few eager collectives of a kind, which is the same on all ranks."""
        for graph in _private.graphs_being_traced():
            graph.distcore_communicates = True
        if tf.executing_eagerly():
            if self._quiet[kind] < _QUIET:
                self._quiet[kind] = 0 if self.compare() else self._quiet[kind] + 1
            self.clock += 1

    def before_gradient(self) -> None:
        """End those comparisons. From here on, the exchange of gradients says when one is due."""
        self.before_collective("gradient")
        if tf.executing_eagerly():
            self._quiet = collections.Counter(dict.fromkeys(self._quiet, _QUIET))

    def before_trace_runs(self, graph: tf.Graph, inputs: list[tf.Tensor]) -> None:
        """Note the arguments that meet a batch in a traced function, when it is first given any."""
        if lines := getattr(graph, "distcore_arguments", None):
            for inner, outer in zip(graph.inputs, inputs, strict=False):
                if inner.name in lines and outer.distcore_tag is None:
                    self._note_sources(outer, lines[inner.name])
            if tf.executing_eagerly():
                lines.clear()
        if hasattr(graph, "distcore_communicates"):
            self.clock += tf.executing_eagerly()
            for outer_graph in _private.graphs_being_traced():
                outer_graph.distcore_communicates = True

    def after_call(self, function: Any, clock_before: int) -> None:
        """Compare after the first call of a `tf.function` with a collective, which all ranks make."""
        has_communicated = self.clock != clock_before and tf.executing_eagerly() and acts_for_owner()
        if has_communicated and function not in self._compared_functions:
            self._compared_functions.add(function)
            self.compare()

    def compare(self) -> bool:
        """Raise an error if ranks have used different values. Return whether any had something to compare."""
        pending, self.pending = self.pending, {}
        mine = [number for key, (_, used) in pending.items() for each in used for number in (key, *each)]
        with plain():
            if not (most := max(count for (count,) in gather(self._peers, [len(mine)]))):
                return False
            bits = np.pad(np.array(mine, np.float64), (0, most - len(mine))).view(np.int64)
            tables = (
                np.array(gather(self._peers, bits.tolist())).view(np.float64).reshape(self._peers.size, -1, 3)
            )
        for key in np.unique(tables[..., 0][tables[..., 0] > 0]):
            first, *others = (found for table in tables if len(found := table[table[:, 0] == key, 1:]))
            if not all(_agree(first, other) for other in others):
                raise ShardingError(
                    f"{pending.get(int(key), [self._line()])[0]}: a tensor, array or variable that meets the "
                    "batch here differs between ranks, so they do not compute one device's result. Seed it "
                    "alike, or use rt.broadcast or rt.distribute on it. Code that is meant for each rank's "
                    "own rows goes inside `with rt.per_rank():`."
                )
        return True

    def _note_sources(self, tensor: tf.Tensor, line: str | None) -> None:
        """Follow a traced tensor back to the constants, captured values and arguments that it comes from."""
        waiting = [tensor]
        while waiting:
            last = waiting.pop()
            if last.distcore_tag is not None or "distcore_noted" in vars(last):
                continue
            if not tf.is_symbolic_tensor(last):
                if last.dtype != tf.resource or not self._is_replica(last):
                    self._summarize(last, line := line or self._line())
                continue
            last.distcore_noted = True
            if last.op.type == "Const":
                # Sizes and axes are left out, since one rank may know a size that another traces.
                if not last.dtype.is_integer or last.shape.num_elements() > 4:
                    self._summarize(last, line := line or self._line())
            elif last.op.type != "Placeholder":
                waiting += [] if last.op.type in ("Shape", "ShapeN", "Size") else last.op.inputs
            elif outer := [outer for outer, inner in getattr(last.graph, "captures", ()) if inner is last]:
                waiting += outer
            else:
                known, line = getattr(last.graph, "distcore_arguments", {}), line or self._line()
                last.graph.distcore_arguments = known | {last.name: line}

    def _summarize(self, tensor: tf.Tensor, line: str) -> None:
        if mesh_of(tensor) is not None or (values := _values(tensor)) is None:
            return
        flat = values.reshape(-1)[:: values.size // _SAMPLE | 1].real.astype(np.float64)
        flat = np.clip(np.nan_to_num(flat), -1e100, 1e100)
        key = 1 + zlib.crc32(f"{self.clock} {line.rpartition('/')[2]} {values.dtype} {values.ndim}".encode())
        summary = float(flat @ np.cos(np.arange(flat.size))), float(np.linalg.norm(flat))
        self.pending.setdefault(key, (line, set()))[1].add(summary)


def _values(tensor: tf.Tensor) -> np.ndarray | None:
    """Return the numbers in a constant, an eager tensor, or the variable that has this handle."""
    if tensor.dtype == tf.resource and (dtype := _private.dtype_behind(tensor)):
        # It may be a lookup table, or a variable that its function has yet to initialize.
        with tf.init_scope(), _private.stop_recording(), contextlib.suppress(tf.errors.OpError):
            tensor = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=dtype)
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        return None
    return np.asarray(tf.get_static_value(tensor) if tf.is_symbolic_tensor(tensor) else tensor.numpy())


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether one rank has used only what the other has, which may have run the line more often."""
    matches = (abs(first[:, None] - second) <= _TOLERANCE * second[:, 1:]).all(-1)
    return bool(matches.any(0).all() or matches.any(1).all())
