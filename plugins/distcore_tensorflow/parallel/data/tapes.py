"""Giving one device's gradients as `tf.GradientTape` and `tf.gradients` hand them out.

A tape's result is the one place that every training loop passes through, before it clips and whatever it
updates with. TensorFlow has no hook there, so the tape's methods are wrapped while a model is distributed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from distcore import ArgumentError
from distcore.allreduce import Reduction
from distcore_tensorflow import patches
from distcore_tensorflow.models.sharded_parameter import fit_gradient, is_sharded
from distcore_tensorflow.parallel.data.gradients import average
from distcore_tensorflow.parallel.data.replicas import Replicas
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.rows.derivatives import as_total, comes_from_a_batch, of_rows, seeds_for
from distcore_tensorflow.rows.tags import Mark, plain, rows_of, seen_tag, state, tag_of, tagged
from distcore_tensorflow.tensors import VARIABLES

Backward = Callable[[list[Any], list[Any], Any], list[Any]]
"""Takes targets, sources and output gradients, and returns this rank's gradients."""

_MEAN = Reduction("mean")
_clients: list[tuple[BatchComm, Replicas]] = []
"""The open runtimes, which share the wrappers."""
_wrappers = contextlib.ExitStack()


@contextlib.contextmanager
def local_gradients() -> Iterator[None]:
    """Return a scope in which tapes give this rank's own gradients."""
    before, state.local_gradients = state.local_gradients, True
    try:
        with plain():
            yield
    finally:
        state.local_gradients = before


def differentiate(
    comm: BatchComm,
    reductions: Sequence[Reduction | None],
    backward: Backward,
    target: Any,
    sources: list[Any],
    seeds: Any,
) -> list[Any]:
    """Return the gradients of a flat list of sources, averaging those that have a reduction.

    If the target comes from a batch, every gradient is that of one device.
    """
    is_global = comes_from_a_batch(target)
    state.has_sent_rows = False
    if any(reductions) and Mark.EARLY in map(seen_tag, tf.nest.flatten(target)):
        comm.note_early_step()
    # Tapes inside custom gradients, such as tf.recompute_grad's, feed this one.
    with local_gradients():
        if not is_global:
            return average(comm.peers, sources, backward(target, sources, seeds), reductions)
        comm.constants.before_collective(has_gradient=True)
        targets = tf.nest.flatten(target)
        given = [None] * len(targets) if seeds is None else tf.nest.flatten(seeds)
        gradients = backward(targets, sources, seeds_for(comm, targets, given))
        is_whole = [rows_of(source) is None and tag_of(source) is not Mark.OWN for source in sources]
        reductions = [(r or _MEAN) if whole else None for r, whole in zip(reductions, is_whole, strict=True)]
        gradients = average(comm.peers, sources, gradients, reductions, comm)
        return [
            as_total(gradient) if whole else of_rows(comm, gradient, tag_of(source))
            for source, gradient, whole in zip(sources, gradients, is_whole, strict=True)
        ]


@contextlib.contextmanager
def averaging(comm: BatchComm, replicas: Replicas) -> Iterator[None]:
    """Have every tape average the gradients of replicas, and of whatever a batch has met."""
    if not _clients:
        arounds: dict[Any, Any] = {
            patches.GRADIENT: _of_tape,
            patches.JACOBIAN: _jacobian,
            patches.BATCH_JACOBIAN: _batch_jacobian,
        }
        _wrappers.enter_context(patches.wrapping(arounds | dict.fromkeys(patches.GRAPH_GRADIENTS, _of_graph)))
    _clients.append((comm, replicas))
    try:
        yield
    finally:
        _clients.remove((comm, replicas))
        if not _clients:
            _wrappers.close()


def _of_tape(
    method: Callable[..., Any],
    tape: tf.GradientTape,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
) -> Any:
    backward = functools.partial(method, tape, unconnected_gradients=unconnected_gradients)
    if state.local_gradients or state.recomputing or target is None:
        return backward(target, sources, output_gradients)
    if state.within_a_row:  # The gradient of one example.
        with local_gradients():
            return backward(target, sources, output_gradients)
    gradients = _gradients(backward, target, tf.nest.flatten(sources), output_gradients)
    return tf.nest.pack_sequence_as(sources, gradients)


def _of_graph(
    original: Callable[..., Any], ys: Any, xs: Any, grad_ys: Any = None, *args: Any, **kwargs: Any
) -> Any:
    def backward(targets: Any, sources: Any, seeds: Any) -> Any:
        return original(targets, sources, seeds, *args, **kwargs)

    if state.local_gradients:
        return backward(ys, xs, grad_ys)
    return _gradients(backward, ys, tf.nest.flatten(xs), grad_ys)


def _gradients(backward: Backward, target: Any, sources: list[Any], seeds: Any) -> list[Any]:
    if any(map(is_sharded, sources)):  # DTensor has reduced these.
        with plain():
            gradients = list(map(fit_gradient, sources, backward(target, sources, seeds)))
        _clients[-1][1].drift.note_step(sources)
        return gradients
    try:
        found = [(*client, client[1].reductions(sources)) for client in reversed(_clients)]
        comm, replicas, reductions = next((each for each in found if any(each[2])), found[0])
        if comes_from_a_batch(target):
            pairs = zip(sources, reductions, strict=True)
            replicas.require_alike([s for s, r in pairs if not r and isinstance(s, VARIABLES)])
    except ArgumentError:
        _clients[-1][0].constants.forget()  # A later step would report the same difference again.
        raise
    gradients = differentiate(comm, reductions, backward, target, sources, seeds)
    replicas.drift.note_step(sources)
    return gradients


def _jacobian(method: Callable[..., Any], tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    if not state.local_gradients and comes_from_a_batch(target):
        _clients[-1][0].refuse("The Jacobian of what was computed on a sharded batch is not supported.")
    with local_gradients():
        return method(tape, target, *args, **kwargs)


def _batch_jacobian(
    method: Callable[..., Any], tape: Any, target: Any, source: Any, *args: Any, **kwargs: Any
) -> Any:
    rows = rows_of(source) if not state.local_gradients and comes_from_a_batch(target) else None
    if comes_from_a_batch(target) and not (rows and rows.dim == 0 and rows.matches(rows_of(target))):
        _clients[-1][0].refuse("batch_jacobian needs a target and a source with the batch's rows first.")
    with local_gradients():
        return tagged(method(tape, target, source, *args, **kwargs), rows)
