"""Random draws: those for rows differ between ranks, and all others agree where the batch meets them.

Rank 0 always draws what TensorFlow alone would. A stateless op with a seed of the program's own is a pure
function, and is left alone.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from distcore.backend import Patch
from distcore_keras import storage
from distcore_keras.patches import NEW_SEED_GENERATOR, NEXT_SEED
from distcore_tensorflow import _private
from distcore_tensorflow.rows.calls import Call, NeedsWhole, Results, known_sizes, own_sizes
from distcore_tensorflow.rows.comm import BatchComm, current
from distcore_tensorflow.rows.tags import (
    RANDOM,
    Mark,
    Mode,
    Rows,
    Tag,
    is_collective,
    joined,
    plain,
    retagged,
    rows_of,
    state,
    tag_of,
    tagged,
    tracing_a_step,
)
from distcore_tensorflow.sharded.layouts import is_dtensor, runs_on_mesh
from distcore_tensorflow.tensors import creating_now

_STRIDE = 1_000_003
_STATEFUL_BY_SHAPE = """ParameterizedTruncatedNormal RandomGamma RandomPoissonV2 RandomStandardNormal
    RandomUniform RandomUniformInt TruncatedNormal""".split()  # noqa: SIM905
_STATELESS_BY_SHAPE = """StatelessParameterizedTruncatedNormal StatelessRandomBinomial StatelessRandomGammaV2
    StatelessRandomGammaV3 StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomPoisson
    StatelessRandomUniform StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2
    StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessTruncatedNormal
    StatelessTruncatedNormalV2""".split()  # noqa: SIM905
_BY_SHAPE = frozenset([*_STATEFUL_BY_SHAPE, *_STATELESS_BY_SHAPE])
STATEFUL = frozenset(
    [*_STATEFUL_BY_SHAPE, "Multinomial", "RandomShuffle", "SampleDistortedBoundingBoxV2"]
    + [f"{kind}CandidateSampler" for kind in ("FixedUnigram", "LearnedUnigram", "LogUniform", "Uniform")]
)
STATELESS = frozenset([*_STATELESS_BY_SHAPE, "StatelessMultinomial", "StatelessShuffle"])
DRAWING = STATEFUL | STATELESS
GENERATOR = "RngReadAndSkip"
"""The op from which a `tf.random.Generator` has its seeds."""


def seeds_of_generator(call: Call) -> Results:
    """Mark what a `tf.random.Generator` reads, so that the draws from it are known to be random."""
    if call.is_per_rank:
        return [call.run(call.inputs, None)[0] + call.comm.peers.index * _STRIDE]
    _agree_on_a_mesh(call.comm, call.inputs[0], tf.int64)
    return call.run(call.inputs, Mark.CHOICE)


def _tracing_on_a_mesh() -> bool:
    return any(map(runs_on_mesh, _private.graphs_being_traced()))


def _agree_on_a_mesh(comm: BatchComm, handle: tf.Tensor, dtype: Any) -> None:
    """Give a generator rank 0's state now, since DTensor's functions cannot ask for its draws later."""
    if _tracing_on_a_mesh() and not tf.is_symbolic_tensor(handle) and not is_dtensor(handle):
        with tf.init_scope(), plain():
            own = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
            tf.raw_ops.AssignVariableOp(resource=handle, value=comm.agreed(own))


def is_draw(call: Call) -> bool:
    """Whether an op is random, and not a pure function of a seed that the program gave."""
    if call.op in STATELESS:
        return tag_of(call.inputs[seed_place(call.op)]) in RANDOM
    return call.op in STATEFUL


def draw(call: Call) -> Results:
    """Apply a random op."""
    comm = call.comm
    if call.is_per_rank:
        return _draw_own(call, call.inputs, None)
    with contextlib.suppress(NeedsWhole):
        if (results := _draw_rows(call)) is not None:
            return results
    if call.op in STATEFUL and _tracing_on_a_mesh():
        comm.refuse(
            "Under a plan that splits, ranks would not agree on this random draw in a tf.function.",
            "Use keras.random or tf.random.stateless_*.",
        )
    collective = tracing_a_step() or any(map(is_collective, map(tag_of, call.inputs)))
    inputs = [comm.whole(each) if rows_of(each) else each for each in call.inputs]
    if collective:
        return [comm.agreed(result) for result in call.run(inputs, None)]
    is_single = call.op in _BY_SHAPE and inputs[0].shape.num_elements() == 0
    if comm.has_batches or is_single or call.op not in _BY_SHAPE:
        return [_marked(result) for result in call.run(inputs, None)]
    # A program that shards no batch feeds each rank rows of its own, and this may be noise for them.
    (own,) = _draw_own(call, inputs, None)
    is_for_a_layer = call.op in STATELESS and tag_of(inputs[seed_place(call.op)]) is Mark.DRAWN
    own = _marked(own) if is_for_a_layer else tagged(own, Mark.EARLY)
    if tf.executing_eagerly() and not _private.may_record():
        seeded = call.run(inputs, None)[0] if comm.peers.index else retagged(own, None)
        own.distcore_as_seeded = _marked(seeded)
    return [own]


def as_seeded(tensor: Any) -> Any:
    """Return the draw that the seed alone gives, in place of this rank's own, unless a tape is recording.

    Before the first batch, a draw may be noise for this rank's rows or data for all ranks, so both are kept.
    """
    if tag_of(tensor) not in RANDOM or _private.may_record():
        return tensor
    return vars(tensor).get("distcore_as_seeded", tensor)


def run_on_both_draws(call: Call, tag: Tag | None) -> Results | None:
    """Apply an op to this rank's own draws and to the seeded ones, if its inputs have both."""
    seeded = tf.nest.map_structure(as_seeded, call.inputs)
    if all(map(operator.is_, tf.nest.flatten(seeded), tf.nest.flatten(call.inputs))):
        return None
    results = call.run(seeded, joined(list(map(tag_of, tf.nest.flatten(seeded)))))
    if call.comm.has_batches or not _private.is_stateless_op(call.op):
        return results
    owns = call.run(call.inputs, tag)
    for own, result in zip(owns, results, strict=True):
        own.distcore_as_seeded = result
    return owns


def _marked(result: tf.Tensor) -> tf.Tensor:
    return tagged(result, Mark.CHOICE if result.shape.rank in (0, 1) else Mark.DRAWN)


def _draw_rows(call: Call) -> Results | None:
    """Draw only this rank's part of what has an entry for each row. Return None for anything else."""
    first, seed = call.inputs[0], seed_place(call.op)
    if call.op.endswith("Multinomial"):
        rows = rows_of(first)
        return _draw_own(call, call.inputs, rows) if rows and rows.dim == 0 else None
    settings = [each for i, each in enumerate(call.inputs[1:], 1) if i != seed and each.dtype != tf.uint64]
    if call.op not in _BY_SHAPE or rows_of(first) or any(each.shape.rank != 0 for each in settings):
        return None
    if (rows := _rows_of_shape(call.comm, first)) is None:
        return None
    inputs = [own_sizes(first, rows)]
    inputs += [call.comm.whole(t) if any(t is each for each in settings) else t for t in call.inputs[1:]]
    (result,) = _draw_own(call, inputs, rows)
    result.set_shape(rows.own_shape(tf.TensorShape(known_sizes(first))))
    return [result]


def _rows_of_shape(comm: BatchComm, shape: tf.Tensor) -> Rows | None:
    """Say how to cut a draw. Any cut gives the right result, and that of the batch saves work."""
    if (rows := vars(shape).get("distcore_shape_of")) is not None:
        return rows
    if comm.batch is None or not (_private.may_record() if tf.executing_eagerly() else tracing_a_step()):
        return None
    count, rows = comm.batch
    sizes = known_sizes(shape)
    if sizes and (sizes[0] == count or (len(sizes) > 2 and sizes[0] and sizes[0] % count == 0)):
        return rows
    return rows if sizes and sizes[0] is None and _is_a_count_of_rows(shape, rows) else None


def _is_a_count_of_rows(shape: tf.Tensor, rows: Rows) -> bool:
    """Whether a traced shape begins with ``tf.shape(batch)[0]``."""
    if shape.op.type != "Pack" or (entry := shape.op.inputs[0].op).type != "StridedSlice":
        return False
    source, begin = entry.inputs[:2]
    return rows.matches(vars(source).get("distcore_shape_of")) and list(tf.get_static_value(begin)) == [0]


def _draw_own(call: Call, inputs: list[Any], tag: Rows | None) -> Results:
    offset = call.comm.peers.index * _STRIDE
    if call.op in STATEFUL:
        seeds = call.attrs.get("seed") or 0, call.attrs.get("seed2") or 0
        return call.run(inputs, tag, **({"seed2": seeds[1] + offset} if any(seeds) else {}))
    inputs, place = list(inputs), seed_place(call.op)
    if offset:
        inputs[place] = tf.bitwise.bitwise_xor(inputs[place], tf.constant(offset, inputs[place].dtype))
    return call.run(inputs, tag)


def seed_place(op: str) -> int:
    """Return which input of a stateless random op is its seed."""
    return 0 if op in STATEFUL else 2 if op == "StatelessMultinomial" else 1


def _next_seed(original: Callable[..., Any], generator: Any, *args: Any, **kwargs: Any) -> Any:
    """Mark the seeds of Keras's generators as random."""
    if (stored := storage(generator.state)) is not None and hasattr(stored, "handle"):
        _agree_on_a_mesh(current(), stored.handle, stored.dtype)
    seed = original(generator, *args, **kwargs)
    if _tracing_on_a_mesh() or (stored is not None and current().peers.ops.is_global(stored)):
        return seed
    if state.mode is Mode.PER_RANK:
        return seed + current().peers.index * _STRIDE
    if state.mode is not Mode.GLOBAL:
        return seed
    # The generator of a distributed layer, such as dropout, differs between ranks with or without batches.
    is_a_layers = not current().has_batches and stored is not None and current().is_replica(stored.handle)
    return retagged(seed, Mark.DRAWN if is_a_layers else Mark.CHOICE)


def _make_generator(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    with creating_now() if _tracing_on_a_mesh() else contextlib.nullcontext():
        original(*args, **kwargs)


WRAPPERS: dict[Patch, Any] = {NEW_SEED_GENERATOR: _make_generator, NEXT_SEED: _next_seed}
