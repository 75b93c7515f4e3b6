"""Batches with what only TensorFlow has: ragged tensors, string tensors and traced values."""

import numpy as np
import tensorflow as tf

import distcore as dc


def check_ragged_and_string_tensors_are_padded_and_compared(case):
    rt, rows = case.rt, 2 * case.rt.world_size
    rt.distribute({"w": tf.Variable(0.0)})
    tokens, names = [[row] * row for row in range(rows - 1)], [b"row %d" % row for row in range(rows - 1)]
    batch, mask = rt.shard_batch({"tokens": tf.ragged.constant(tokens), "names": tf.constant(names)}, "pad")
    case.expect(batch["tokens"].to_list() == [*tokens, tokens[0]])
    case.expect(rt.local(batch["names"]).numpy().tolist() == [*names, names[0]][2 * rt.rank :][:2])
    sums = tf.cast(tf.reduce_sum(batch["tokens"], 1), tf.float32)
    case.close(tf.reduce_sum((sums + 1) * mask), np.float32(sum(map(sum, tokens)) + rows - 1))
    for odd in (tf.ragged.constant([[1] * rt.rank, [1]] * rows), tf.constant([str(rt.rank)] * rows)):
        with case.raises(dc.ArgumentError, "differs between rank 0 and rank 1"):
            rt.shard_batch(odd)


def check_a_traced_batch_is_compared_whenever_it_runs(case):
    rt = case.rt
    rt.distribute({"w": tf.Variable(0.0)})
    x = case.random((2 * rt.world_size, 3))
    mean = tf.function(lambda batch: rt.mean(rt.shard_batch(batch)))
    case.close(mean(tf.constant(x)), x.mean(), atol=1e-6)
    with case.raises(Exception, "differs between rank 0 and rank 1"):
        mean(tf.constant(x + np.float32(rt.rank)))
    case.close(mean(tf.constant(2 * x)), 2 * x.mean(), atol=1e-6)
