"""Averaging gradients over the ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from distcore.allreduce import Peers, Reduction
from distcore.backend import gather_uneven, group_indices, require_owner_thread
from distcore.tensors import Tensor
from distcore_keras import storage
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.tensors import dense

_NONE, _SPARSE, _DENSE = range(3)


def average(
    peers: Peers,
    sources: Sequence[Any],
    gradients: Sequence[Any],
    reductions: Sequence[Reduction | None],
    comm: BatchComm | None = None,
) -> list[Any]:
    """Average the gradient of each floating source that has a reduction. `comm` is that of their batch."""
    results = list(gradients)
    keys = [
        id(r) if r and storage(s).dtype.is_floating else None
        for s, r in zip(sources, reductions, strict=True)
    ]
    for key, indices in group_indices(keys).items():
        if key is None or not (reduction := reductions[indices[0]]):
            continue
        sparse = _sparse_everywhere(peers, reduction, [gradients[i] for i in indices], comm)
        for i in (i for i, is_sparse in zip(indices, sparse, strict=True) if is_sparse):
            source = storage(sources[i])
            is_shared = comm is not None and tuple(source.shape) not in comm.looked_up
            results[i] = _average_slices(peers, source, gradients[i], is_shared)
        if rest := [i for i, is_sparse in zip(indices, sparse, strict=True) if not is_sparse]:
            means = _average(peers, reduction, [sources[i] for i in rest], [gradients[i] for i in rest])
            for i, mean in zip(rest, means, strict=True):
                results[i] = mean
    return results


def _sparse_everywhere(
    peers: Peers, reduction: Reduction, gradients: list[Any], comm: BatchComm | None
) -> list[bool]:
    """Say which gradients stay slices. Traced code needs no exchange, since all ranks trace the same."""
    kinds = [
        _NONE if g is None else _SPARSE if isinstance(g, tf.IndexedSlices) else _DENSE for g in gradients
    ]
    if tf.executing_eagerly() and peers.size > 1:
        require_owner_thread("Training")
        # The same exchange compares what has met the batch, so a step needs no other for that.
        digest = comm.constants.digest() if comm else 0
        said = peers.poll(f"averaging {len(kinds)} gradients", [*kinds, digest]) or [[*kinds, digest]]
        *by_gradient, digests = zip(*said, strict=True)
        kinds = list(map(max, by_gradient))
        if comm:
            comm.constants.compare(digests_agree=len(set(digests)) == 1)
    return [kind == _SPARSE and not (reduction.is_stateful or reduction.compression) for kind in kinds]


def _average_slices(peers: Peers, source: Any, slices: Any, is_shared: bool) -> tf.IndexedSlices:
    """Return the slices that one device would have, since Keras's optimizers square each on its own.

    Those are all ranks' in turn. If the indices are `shared`, as positions are, each rank has a term of each.
    """
    if peers.size == 1:
        return slices
    require_owner_thread("Training")
    if slices is None:
        slices = tf.IndexedSlices(tf.zeros([0, *source.shape[1:]], source.dtype), tf.zeros(0, tf.int64))
    values = tf.ensure_shape(slices.values, [None, *source.shape[1:]]) / peers.size
    parts = [tf.reshape(tf.cast(slices.indices, tf.int64), [-1]), values]
    indices, values = gather_uneven(peers, parts, "averaging a sparse gradient")
    if is_shared:
        indices, values = _merged_if_alike(indices, values, parts[0], peers.size)
    values.set_shape([None, *source.shape[1:]])
    return tf.IndexedSlices(values, tf.cast(indices, slices.indices.dtype), tf.shape(source))


def _merged_if_alike(indices: Tensor, values: Tensor, own: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
    count, repeated = tf.size(own), tf.tile(own, [ranks])
    common = tf.minimum(tf.size(repeated), tf.size(indices))
    is_alike = tf.equal(tf.size(repeated), tf.size(indices)) & tf.reduce_all(
        repeated[:common] == indices[:common]
    )
    kept = tf.where(is_alike, count, tf.size(indices))
    return indices[:kept], tf.math.unsorted_segment_sum(
        values, tf.range(tf.size(indices)) % tf.maximum(kept, 1), kept
    )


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
    require_owner_thread("Training")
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
    with peers.routine():
        return reduction(peers, tensors, keys=keyed)


def _differentiable(peers: Peers, reduction: Reduction) -> Callable[..., list[Tensor]]:
    """Return a mean over the peers that an outer tape can go through, for a loss that contains gradients."""

    @tf.custom_gradient
    def mean(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor]]]:
        def adjoint(*cotangents: Any) -> list[Tensor]:
            pairs = zip(tensors, cotangents, strict=True)
            return mean(*(tf.zeros_like(t) if c is None else dense(c) for t, c in pairs))

        with peers.routine():
            return reduction(peers, [peers.ops.operand(tensor) for tensor in tensors]), adjoint

    return mean
