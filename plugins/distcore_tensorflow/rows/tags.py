"""Tags, which say how a tensor relates to the batch, and the modes in which a thread heeds them."""

import enum
import math
import threading
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import attrs
import tensorflow as tf

from distcore_tensorflow import _private


@attrs.frozen
class Rows:
    """The tensor is this rank's part of one dimension. The parts follow each other by rank."""

    dim: int
    shares: tuple[int, ...]
    """The ratio of the ranks' lengths, in lowest terms."""
    rank: int
    real: Fraction | None = None
    """If the batch is padded, the fraction of this rank's part that comes before the padding."""

    @classmethod
    def of(cls, counts: Sequence[int], rank: int, dim: int = 0) -> "Rows":
        """Describe parts of these lengths."""
        unit = math.gcd(*counts)
        return cls(dim, tuple(count // unit for count in counts), rank)

    def at(self, dim: int) -> "Rows":
        """Return the same split along another dimension."""
        return self if dim == self.dim else Rows(dim, self.shares, self.rank, self.real)

    def matches(self, other: Any) -> bool:
        """Whether another tag cuts the same dimension in the same places."""
        return isinstance(other, Rows) and (self.dim, self.shares) == (other.dim, other.shares)

    def divides(self, size: int) -> bool:
        """Whether a dimension of this size can be cut so."""
        return size % sum(self.shares) == 0

    def own(self, size: Any) -> Any:
        """Return this rank's length, given the whole one as a number or a tensor."""
        return size // sum(self.shares) * self.shares[self.rank]

    def start(self, size: Any) -> Any:
        """Return where this rank's part begins, given the whole length."""
        return size // sum(self.shares) * sum(self.shares[: self.rank])

    def whole(self, size: Any) -> Any:
        """Undo `own`."""
        return size // self.shares[self.rank] * sum(self.shares)

    def own_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        """Return the static shape of this rank's part."""
        return self._resized(shape, self.own)

    def whole_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        """Undo `own_shape`."""
        return self._resized(shape, self.whole)

    def _resized(self, shape: tf.TensorShape, resize: Any) -> tf.TensorShape:
        if shape.rank is None or shape.rank <= self.dim or shape[self.dim] is None:
            return shape
        return tf.TensorShape([resize(n) if dim == self.dim else n for dim, n in enumerate(shape)])


@attrs.frozen
class Padded:
    """The tensor is a DTensor whose first dimension has the rows of a padded batch."""

    real: tuple[bool, ...]


class Mark(enum.Enum):
    """The tags of tensors that are not cut."""

    TOTAL = "It comes from the whole batch, and is the same on all ranks."
    DRAWN = "It comes from a random draw, and takes rank 0's value where it meets the batch."
    CHOICE = "Like DRAWN, from so few numbers that Python may branch on it."
    EARLY = "Like DRAWN, but ranks drew it differently because the program had sharded no batch yet."
    OWN = "The program has asked for this rank's rows, so it differs between ranks on purpose."
    EMPTY = "A list of tensors with nothing in it yet."


Tag = Rows | Padded | Mark | None
RANDOM = (Mark.EARLY, Mark.DRAWN, Mark.CHOICE)


class Mode(enum.Enum):
    GLOBAL = "The program's code: batches look whole."
    PER_RANK = "The program's code for one rank: tags are ignored, and random draws differ by rank."
    PLAIN = "TensorFlow's and distcore's own code: nothing is changed."


class NotByRow(Exception):
    """A function that is being mapped over rows uses the batch, or changes a variable."""

    ag_pass_through = True


class _State(threading.local):
    mode = Mode.GLOBAL
    resumed: Mode | None = None
    """While TensorFlow's own code runs, the mode to restore when it calls the program's function."""
    within_a_row = False
    """Whether a function is being mapped over this rank's rows."""
    local_gradients = False
    """Whether tapes give this rank's own gradients, without averaging them."""
    recomputing = False
    """Whether `tf.recompute_grad` is in its backward pass."""
    has_sent_rows = False
    """Whether this step has passed rows of the batch to a collective under a tape."""


state = _State()


class in_mode:
    """A scope with another mode. It is a class because every op on a batch enters one."""

    def __init__(self, mode: Mode = Mode.PLAIN, resumed: Mode | None = None) -> None:
        self._wanted = mode, resumed

    def __enter__(self) -> None:
        self._before = state.mode, state.resumed
        state.mode, state.resumed = self._wanted

    def __exit__(self, *error: object) -> None:
        state.mode, state.resumed = self._before


def plain() -> in_mode:
    """Return a scope in which every tensor is what this rank holds."""
    return in_mode()


def tag_of(value: Any) -> Any:
    """Return a value's tag, whatever the mode. That of a `tf.TensorArray` describes its elements."""
    if isinstance(value, tf.Tensor):
        return value.distcore_tag
    return tag_of(value.flow) if isinstance(value, tf.TensorArray) else None


def seen_tag(value: Any) -> Any:
    """Return a value's tag if the current mode heeds it."""
    return tag_of(value) if state.mode is Mode.GLOBAL else None


def rows_of(value: Any) -> Rows | None:
    """Return how a tensor is cut, if it is."""
    return tag if isinstance(tag := tag_of(value), Rows) else None


def is_collective(tag: Tag) -> bool:
    """Whether all ranks are computing a tensor with this tag together."""
    return tag is Mark.TOTAL or isinstance(tag, Rows)


def tagged(tensor: Any, tag: Tag) -> Any:
    """Tag a new tensor in place, and return it. `retagged` is for one that other code has too."""
    if isinstance(tensor, tf.TensorArray):
        tagged(tensor.flow, tag)
    elif tag is not None and isinstance(tensor, tf.Tensor) and tensor.dtype != tf.resource:
        tensor.distcore_tag = tag
        if tf.is_symbolic_tensor(tensor) and is_collective(tag):
            tensor.graph.distcore_has_batch = True
    return tensor


def retagged(tensor: tf.Tensor, tag: Tag) -> tf.Tensor:
    """Return the same value under another tag, differentiably."""
    with plain():
        return tagged(tf.raw_ops.Identity(input=tensor), tag)


def own_rows(tensor: Any) -> Any:
    """Return what this rank holds of a tensor, as a tensor that does not look whole."""
    return retagged(tensor, Mark.OWN) if isinstance(seen_tag(tensor), Rows) else tensor


def joined(tags: Sequence[Tag]) -> Mark | None:
    """Return the mark of what is computed from uncut tensors with these tags."""
    return next((mark for mark in (Mark.OWN, *RANDOM, Mark.TOTAL) if mark in tags), None)


def tracing_a_step() -> bool:
    """Whether a function that works on a batch is being traced."""
    return any(getattr(graph, "distcore_has_batch", False) for graph in _private.graphs_being_traced())


tf.Tensor.distcore_tag = None
