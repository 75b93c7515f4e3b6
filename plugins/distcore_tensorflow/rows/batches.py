"""Making sharded batches, and installing the patches through which they act like the global batch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from distcore.allreduce import Peers
from distcore.cluster import current_infeed
from distcore_tensorflow import datasets, patches
from distcore_tensorflow.rows import control_flow, derivatives, draws, functions
from distcore_tensorflow.rows.appearance import looking_whole
from distcore_tensorflow.rows.calls import need
from distcore_tensorflow.rows.comm import BatchComm, in_use
from distcore_tensorflow.rows.dispatch import intercepting
from distcore_tensorflow.rows.tags import (
    Mark,
    Mode,
    Padded,
    Rows,
    in_mode,
    plain,
    retagged,
    rows_of,
    state,
    tagged,
)

_wrappers = contextlib.ExitStack()


@contextlib.contextmanager
def heeding_tags(comm: BatchComm) -> Iterator[None]:
    """Return a scope in which TensorFlow heeds tags. Such scopes may end in any order."""
    in_use.append(comm)
    if len(in_use) == 1:
        _wrappers.enter_context(intercepting())
        _wrappers.enter_context(looking_whole())
        for module in (functions, control_flow, derivatives, draws):
            _wrappers.enter_context(patches.wrapping(module.WRAPPERS))
    try:
        yield
    finally:
        if len(in_use) == 1:
            _wrappers.close()
        in_use.remove(comm)


def drawing_by_share(comm: BatchComm) -> contextlib.AbstractContextManager[None]:
    """Return a scope in which a rank's own dataset draws its own numbers, also before a model is there."""

    def trace(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_own = state.mode is Mode.PER_RANK or current_infeed().num_infeed_hosts > 1
        if is_own or datasets.is_a_share(kwargs.get("dataset")):
            with heeding_tags(in_use[-1] if in_use else comm), in_mode(Mode.PER_RANK):
                return original(*args, **kwargs)
        with plain():
            return original(*args, **kwargs)

    return patches.TRACING_FOR_A_DATASET.wrapping(trace)


def as_rows(comm: BatchComm, own: tf.Tensor, counts: Sequence[int]) -> tf.Tensor:
    """Return this rank's rows as a tensor of the batch, given every rank's number of rows."""
    rows = Rows.of(counts if any(counts) else [1] * len(counts), comm.peers.index)
    for each in in_use:
        each.note_batch(sum(counts), rows)
    state.has_sent_rows = False
    return retagged(own, rows)


def note_dtensors() -> None:
    """Note that a model or a batch is made of DTensors."""
    for each in in_use:
        each.has_dtensors = True


def as_whole(tensor: tf.Tensor) -> tf.Tensor:
    """Return a tensor of a batch that has too few rows to cut."""
    for each in in_use:
        each.looked_up.clear()
    return retagged(tensor, Mark.TOTAL)


def terms_of_mean(comm: BatchComm, values: Any, weight: Any) -> tuple[Any, Any, Any]:
    """See `Training.terms_of_mean`. The values or the weight, which has their leading dimensions, are cut."""
    lead = values if rows_of(values) else weight
    rows = need(rows_of(lead))

    def own(value: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value)
        if tensor.shape.rank <= rows.dim:
            return comm.whole(tensor)
        return retagged(comm.cut(tensor, rows, lead.shape[rows.dim], broadcasts=True), Mark.OWN)

    def add_up(partial: tf.Tensor) -> tf.Tensor:
        with plain():
            return comm.total(partial)

    with plain():
        return add_up, own(values), None if weight is None else own(weight)


def with_padding(peers: Peers, tensor: Any, real: np.ndarray) -> Any:
    """Note in a tensor's tag where its padding begins. `real` has a bool for each row of the batch."""
    if isinstance(tensor, tf.Tensor) and tensor.shape.rank and peers.ops.is_global(tensor):
        return tagged(tensor, Padded(tuple(real.tolist())))
    if (rows := rows_of(tensor)) is None:
        return tensor
    mine = np.split(real, peers.size)[peers.index]
    return retagged(tensor, attrs.evolve(rows, real=Fraction(int(mine.sum()), len(mine))))
