"""Averaging gradients as `tf.GradientTape` hands them out.

A tape's result is the one place that every training loop passes through, before it clips and whatever it
updates with. TensorFlow has no hook there, so the tape's methods are wrapped while a model is distributed.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from distcore import callers
from distcore.allreduce import Peers, Reduction
from distcore.allreduce.packing import group_indices
from distcore.tensors import Tensor
from distcore_tensorflow.models.stored import fit_gradient, is_sharded
from distcore_tensorflow.models.wrapping import wrapping
from distcore_tensorflow.tensors import dense, storage

Lookup = Callable[[Sequence[Any]], list[Reduction | None]]
"""Gives the reduction of each source that is a distributed variable."""


class _Scope(threading.local):
    local = False
    share: Tensor | None = None


_scope = _Scope()


@contextlib.contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    previous = getattr(_scope, name)
    setattr(_scope, name, value)
    try:
        yield
    finally:
        setattr(_scope, name, previous)


def local_gradients() -> contextlib.AbstractContextManager[None]:
    """Return a scope in which tapes give this rank's own gradients."""
    return _setting("local", True)


def weighted_gradients(share: Tensor) -> contextlib.AbstractContextManager[None]:
    """Return a scope in which this rank's loss counts `share` times. Shares average to one over the ranks."""
    return _setting("share", share)


def average(
    peers: Peers, sources: Sequence[Any], gradients: Sequence[Any], reductions: Sequence[Reduction | None]
) -> list[Any]:
    """Average the gradient of each floating source that has a reduction."""
    results = list(gradients)
    keys = [
        id(r) if r and storage(s).dtype.is_floating else None
        for s, r in zip(sources, reductions, strict=True)
    ]
    for key, indices in group_indices(keys).items():
        if key is not None and (reduction := reductions[indices[0]]):
            means = _average(peers, reduction, [sources[i] for i in indices], [gradients[i] for i in indices])
            for i, mean in zip(indices, means, strict=True):
                results[i] = mean
    return results


def flush(peers: Peers, sources: Sequence[Any], reductions: Sequence[Reduction | None]) -> list[Any]:
    """Return the deferred gradients of the sources that have a reduction, and store none in their place."""
    pairs = zip(sources, reductions, strict=True)
    held = average(peers, sources, [r and tf.zeros_like(storage(source)) for source, r in pairs], reductions)
    for reduction in {id(each): each for each in reductions if each}.values():
        for (_, key), cell in reduction.memory.items():
            if isinstance(key, tuple):  # It says which sources had a gradient.
                cell.write(tf.zeros_like(cell.read()))
    return held


def _average(peers: Peers, reduction: Reduction, sources: list[Any], gradients: list[Any]) -> list[Any]:
    if peers.size == 1 and not reduction.defer:
        return [None if gradient is None else dense(gradient) for gradient in gradients]
    callers.require_home("Training")
    tensors = []
    for source, gradient in zip(map(storage, sources), gradients, strict=True):
        tensors.append(tf.zeros_like(source) if gradient is None else dense(gradient))
        if not tf.executing_eagerly():  # Ranks fuse alike only if they know the same sizes.
            tensors[-1].set_shape(source.shape)
    present = tf.constant([gradient is not None for gradient in gradients], tf.float32)
    if reduction.is_stateful:
        *means, anywhere = _with_memory(peers, reduction, sources, [*tensors, present])
    else:
        *means, anywhere = _differentiable(peers, reduction)(*tensors, present)
    missing = [i for i, gradient in enumerate(gradients) if gradient is None]
    if missing and tf.executing_eagerly():
        found = anywhere.numpy()
        missing = [i for i in missing if not found[i]]
    elif missing:
        tf.debugging.assert_equal(
            tf.gather(anywhere, missing),
            0.0,
            "A variable has a gradient on other ranks and none in the function that this rank traced. "
            "Branch on a tensor rather than on a Python value, or pass unconnected_gradients='zero'.",
        )
    for i in missing:
        means[i] = None
    return means


def _with_memory(
    peers: Peers, reduction: Reduction, sources: list[Any], tensors: list[Tensor]
) -> list[Tensor]:
    """Average a tensor for each source and a last one for them all, deferring or feeding errors back."""
    keys = [id(storage(source)) for source in sources]
    keyed = [*keys, tuple(keys)]
    tensors = [peers.ops.operand(tensor) for tensor in tensors]
    if reduction.defer:  # What is reduced then waits for nothing in this step's backward pass.
        tensors = reduction.delayed(peers.ops, tensors, keyed)
    return reduction(peers, tensors, keys=keyed)


def _differentiable(peers: Peers, reduction: Reduction) -> Callable[..., list[Tensor]]:
    """Return a mean over the peers that an outer tape can go through, for a loss that contains gradients."""

    @tf.custom_gradient
    def mean(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor]]]:
        def adjoint(*cotangents: Any) -> list[Tensor]:
            pairs = zip(tensors, cotangents, strict=True)
            return mean(*(tf.zeros_like(t) if c is None else dense(c) for t, c in pairs))

        return reduction(peers, [peers.ops.operand(tensor) for tensor in tensors]), adjoint

    return mean


class _Tapes:
    """The wrappers on `tf.GradientTape`, which all runtimes of the process share."""

    def __init__(self) -> None:
        self._clients: list[tuple[Peers, Lookup]] = []
        self._wrappers = contextlib.ExitStack()

    @contextlib.contextmanager
    def averaging(self, peers: Peers, lookup: Lookup) -> Iterator[None]:
        """Have every tape average the gradients of the sources that `lookup` knows."""
        if not self._clients:
            for name, around in (
                ("gradient", self._gradient),
                ("jacobian", _locally),
                ("batch_jacobian", _locally),
            ):
                self._wrappers.enter_context(wrapping(tf.GradientTape, name, around))
        client = peers, lookup
        self._clients.append(client)
        try:
            yield
        finally:
            self._clients.remove(client)
            if not self._clients:
                self._wrappers.close()

    def _gradient(
        self,
        method: Callable[..., Any],
        tape: tf.GradientTape,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        original, flat = functools.partial(method, tape), tf.nest.flatten(sources)
        if _scope.local:
            return original(target, sources, output_gradients, unconnected_gradients)
        if any(map(is_sharded, flat)):  # DTensor has reduced these.
            gradients = original(target, flat, output_gradients, unconnected_gradients)
            return tf.nest.pack_sequence_as(sources, list(map(fit_gradient, flat, gradients)))
        for peers, lookup in reversed(self._clients):
            reductions = lookup(flat)
            if any(reductions):
                seeds = _weigh(target, output_gradients)
                # Tapes inside custom gradients, such as tf.recompute_grad's, feed this one.
                gradients = _locally(original, target, flat, seeds, unconnected_gradients)
                if _scope.share is not None:
                    gradients = [g if r else _unweigh(g) for g, r in zip(gradients, reductions, strict=True)]
                return tf.nest.pack_sequence_as(sources, average(peers, flat, gradients, reductions))
        return _locally(original, target, sources, output_gradients, unconnected_gradients)


def _locally(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with local_gradients():
        return method(*args, **kwargs)


def _weigh(target: Any, seeds: Any) -> Any:
    """Scale what flows back from the target, so that a `Runtime.mean` inside it sees every rank's share."""
    if _scope.share is None or target is None:
        return seeds
    targets = tf.nest.flatten(target)
    given = [None] * len(targets) if seeds is None else tf.nest.flatten(seeds)
    return [
        tf.cast(_scope.share, t.dtype) * (tf.ones_like(t) if seed is None else seed)
        for t, seed in zip(targets, given, strict=True)
    ]


def _unweigh(gradient: Any) -> Any:
    if gradient is None:
        return None
    return tf.math.divide_no_nan(dense(gradient), tf.cast(_scope.share, gradient.dtype))


tapes = _Tapes()
