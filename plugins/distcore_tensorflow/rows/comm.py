"""The collectives that the rules for ops are made of. All are differentiable, and run in the plain mode."""

import logging
import math
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from distcore import ShardingError, UnsupportedError
from distcore.allreduce import Peers, Reduction
from distcore.backend import calling_line
from distcore_tensorflow.rows.constants import Constants
from distcore_tensorflow.rows.tags import (
    RANDOM,
    Mark,
    NotByRow,
    Rows,
    Tag,
    plain,
    retagged,
    rows_of,
    seen_tag,
    state,
    tag_of,
    tagged,
)

_SUM = Reduction("sum")
_QUIET_BYTES = 4 << 20
PER_RANK = "Code that is meant for each rank's own rows goes inside `with rt.per_rank():`."

in_use: list["BatchComm"] = []
"""That of each runtime that heeds tags. They have the same ranks, so the latest serves all."""


def current() -> "BatchComm":
    """Return the one that serves the patches of TensorFlow."""
    return in_use[-1]


def all_rows(tensor: Any) -> Any:
    """Return the whole of a tensor that only looks whole, without a tag."""
    if not isinstance(seen_tag(tensor), Rows) or not in_use:
        return tensor
    with plain():
        return retagged(current().whole(tensor, asked=True), None)


def size_of(tensor: tf.Tensor, dim: int) -> Any:
    """Return the length that this rank holds, as a number if that is known."""
    return tf.shape(tensor)[dim] if tensor.shape[dim] is None else tensor.shape[dim]


def stretch(tensor: tf.Tensor, dim: int, start: Any, length: Any) -> tf.Tensor:
    """Return a range of one dimension."""
    return tensor[(*[slice(None)] * dim, slice(start, start + length))]


class BatchComm:
    """One runtime's collectives on batches."""

    def __init__(self, peers: Peers, is_replica: Callable[[tf.Tensor], bool]) -> None:
        """`is_replica` takes the handle of a variable."""
        self.peers = peers
        self.is_replica = is_replica
        self.batch: tuple[int, Rows] | None = None
        """The number of rows of the latest batch, and its cut."""
        self.has_dtensors = False
        self.looked_up: set[tuple[int, ...]] = set()
        """The shapes of the tables in which the rows of a batch have looked something up."""
        self.constants = Constants(peers, is_replica, self.line)
        self._logged: set[str] = set()
        self._early_step: str | None = None

    @property
    def has_batches(self) -> bool:
        """Whether the program works on global batches, rather than on rows of each rank's own."""
        return self.batch is not None or self.has_dtensors

    def note_batch(self, count: int, rows: Rows) -> None:
        """Note the latest batch."""
        self.batch = count, rows
        self._refuse_early_step()

    def note_early_step(self) -> None:
        """Note a step on `Mark.EARLY` draws, which is right only in a program that shards no batch."""
        self._early_step = self._early_step or self.line()
        if self.has_batches:
            self._refuse_early_step()

    def line(self) -> str:
        """Return the program's line that is running or being traced."""
        traced = None if tf.executing_eagerly() else self.peers.ops.traced_line()
        return traced or calling_line()

    def refuse(self, what: str, remedy: str = PER_RANK) -> NoReturn:
        """Raise the error for something that cannot be given its meaning on the whole batch."""
        raise UnsupportedError(f"{self.line()}: {what} {remedy}")

    def log_once(self, message: str, *values: Any) -> None:
        """Log a warning that begins with the program's line, unless that line has had one."""
        if (line := self.line()) not in self._logged:
            self._logged.add(line)
            logging.getLogger("distcore").warning(message, line, *values)

    def total(self, partial: tf.Tensor) -> tf.Tensor:
        """Add up the ranks' tensors."""
        self._before_collective()
        if partial.dtype.is_complex:
            summed = tf.complex(
                *tf.unstack(self.total(tf.stack([tf.math.real(partial), tf.math.imag(partial)])))
            )
        else:
            summed = self.peers.ops.linear(self._add_up, self._add_up, partial)
        return tagged(summed, Mark.TOTAL)

    def agreed(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return rank 0's value of what was drawn at random."""
        if tensor.dtype in (tf.string, tf.variant):
            self.refuse(f"A random {tensor.dtype.name} tensor meets the batch.", "Draw indices instead.")
        if tensor.dtype.is_floating or tensor.dtype.is_complex:
            return self.total(tf.where(self.peers.index == 0, tensor, tf.zeros_like(tensor)))
        wide = tf.cast(tensor, tf.int64) * int(self.peers.index == 0)
        return tagged(tf.cast(self._add_up(wide), tensor.dtype), Mark.TOTAL)

    def whole(self, tensor: Any, asked: bool = False) -> Any:
        """Return any tensor as one device would have it."""
        tag = tag_of(tensor)
        if tag is None:
            self.constants.note(tensor)
        if not isinstance(tag, Rows):
            return self.agreed(tensor) if tag in RANDOM else tensor
        if tensor.dtype == tf.variant or tensor.shape.rank is None:
            self.refuse(
                "This needs all rows of a tf.TensorArray, or of a tensor of unknown rank.",
                "Stack the array, or use tf.ensure_shape, first.",
            )
        self._before_collective()
        if not asked:
            self._log_gather(tensor, tag)
        gathered = self._gather_any(tensor, tag)
        if not tf.executing_eagerly():
            gathered.set_shape(tag.whole_shape(tensor.shape))
        return tagged(gathered, Mark.TOTAL)

    def cut(self, tensor: Any, rows: Rows, own: int | None = None, *, broadcasts: bool = False) -> tf.Tensor:
        """Return this rank's part of any tensor. `own` is the length that it should have, if known.

        If it `broadcasts`, a dimension of size 1 stays. A tensor of the length `own` is taken as cut already:
        one device would refuse it, so it was made for this rank.
        """
        if rows.matches(tag_of(tensor)) or tag_of(tensor) is Mark.OWN:
            return tensor
        if own is not None and rows_of(tensor) is None and tensor.shape[rows.dim] == own != 1:
            return tensor
        # An ordinary tensor may differ between ranks here, since each uses only its own rows of it.
        tensor = tensor if tag_of(tensor) is None else self.whole(tensor)
        size = size_of(tensor, rows.dim)
        if state.has_sent_rows and tensor.dtype != tf.string and tensor.shape[rows.dim] != 1:
            self._require_alike(tensor)
        if not isinstance(size, int):
            start, length = rows.start(size), rows.own(size)
            if broadcasts:
                length = tf.where(tf.equal(size, 1), 1, length)
            return tagged(stretch(tensor, rows.dim, start, length), None if broadcasts else rows)
        if size == 1 and (broadcasts or own == 1):
            return self.whole(tensor)
        if not rows.divides(size) or own not in (None, rows.own(size)):
            raise ShardingError(
                f"{self.line()}: a tensor of shape {tensor.shape} has {size} rows where the batch has "
                f"{'another number' if own is None else rows.whole(own)}. "
                f"A sharded batch looks whole. {PER_RANK}"
            )
        return tagged(stretch(tensor, rows.dim, rows.start(size), rows.own(size)), rows)

    def conformed(self, value: Any, wanted: Tag) -> Any:
        """Return a value as code that was traced for another tag takes it."""
        tag = tag_of(value)
        if isinstance(wanted, Rows):
            if wanted.matches(tag) or tag is Mark.EMPTY:
                return value
            if isinstance(value, tf.TensorArray) or getattr(value, "dtype", None) == tf.variant:
                self.refuse("A tf.TensorArray holds rows of the batch in one place and not in another.")
            return self.cut(tf.convert_to_tensor(value), wanted)
        if isinstance(value, tf.TensorArray):
            return self.whole(value.flow) if isinstance(tag, Rows) else value
        return self.whole(value) if isinstance(tag, Rows) or wanted is Mark.TOTAL else value

    def _refuse_early_step(self) -> None:
        line, self._early_step = self._early_step, None
        if line:
            raise UnsupportedError(
                f"{line}: this step trains on random numbers from before the program's first batch, when "
                "each rank drew its own, so it is not one device's step. Shard the first batch before "
                f"drawing them. {PER_RANK}"
            )

    def _before_collective(self) -> None:
        if state.within_a_row:
            raise NotByRow
        self.constants.before_collective()

    def _require_alike(self, tensor: tf.Tensor) -> None:
        """Refuse Horovod's labels for gathered rows, ``rank * n + range(n)``, since `n` counts all rows."""
        values = tf.reshape(tf.cast(tensor, tf.float64), [-1])
        digest = tf.reduce_sum(values * tf.cast(tf.range(tf.size(values)) + 1, tf.float64))
        most, least = tf.unstack(
            Reduction("max")(self.peers, [self.peers.ops.operand(tf.stack([digest, -digest]))])[0], 2
        )
        what = "This step gathers rows, and a tensor with one for each of the batch differs between ranks."
        if not tf.executing_eagerly():
            tf.raw_ops.Assert(condition=~(most > -least), data=[f"{self.line()}: {what} {PER_RANK}"])
        elif most > -least:
            self.refuse(what)

    def _add_up(self, tensor: tf.Tensor) -> tf.Tensor:
        if state.within_a_row:
            raise NotByRow
        with self.peers.routine():
            return _SUM(self.peers, [self.peers.ops.operand(tensor)])[0]

    def _gather_any(self, tensor: tf.Tensor, rows: Rows) -> tf.Tensor:
        def gather(part: tf.Tensor) -> tf.Tensor:
            return self.peers.ops.linear(lambda own: self._gather(own, rows), scatter, part)

        def scatter(cotangent: tf.Tensor) -> tf.Tensor:
            size = size_of(cotangent, rows.dim)
            return stretch(self._add_up(cotangent), rows.dim, rows.start(size), rows.own(size))

        if tensor.dtype.is_complex:
            return tf.complex(gather(tf.math.real(tensor)), gather(tf.math.imag(tensor)))
        return self._gather_strings(tensor, gather) if tensor.dtype == tf.string else gather(tensor)

    def _gather_strings(self, tensor: tf.Tensor, gather: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        lengths = gather(tf.strings.length(tensor))
        codes = gather(tf.io.decode_raw(tensor, tf.uint8, fixed_length=tf.reduce_max(lengths) + 1))
        letters = tf.gather([bytes([code]) for code in range(256)], tf.cast(codes, tf.int32))
        return tf.strings.substr(tf.strings.reduce_join(letters, -1), tf.zeros_like(lengths), lengths)

    def _gather(self, tensor: tf.Tensor, rows: Rows) -> tf.Tensor:
        peers, dim = self.peers, rows.dim
        mine, longest = rows.shares[rows.rank], max(rows.shares)
        unit, padded = size_of(tensor, dim) // mine, peers.ops.operand(tensor)
        if mine < longest:
            padded = peers.ops.pad(padded, dim, unit * (longest - mine))
        if tensor.shape.num_elements() == 0:
            stacked = tf.stack([padded] * peers.size)
        else:
            with peers.routine(), peers.call("gathering the rows of a batch") as call:
                call.describe((), [padded])
                stacked = peers.fastest([padded]).all_gather(padded)
        parts = zip(tf.unstack(stacked, peers.size), rows.shares, strict=True)
        return tf.concat([t if n == longest else stretch(t, dim, 0, unit * n) for t, n in parts], dim)

    def _log_gather(self, tensor: tf.Tensor, rows: Rows) -> None:
        sizes = rows.whole_shape(tensor.shape).as_list()
        sizes[rows.dim] = sizes[rows.dim] or (self.batch[0] if self.batch else 1)
        nbytes = math.prod(size or 1 for size in sizes) * tensor.dtype.size
        if nbytes > _QUIET_BYTES:
            self.log_once(
                "%s works across the rows of the batch, so every rank gathers %.0f MiB.", nbytes / (1 << 20)
            )
