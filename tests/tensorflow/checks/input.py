"""Batches with what only TensorFlow has: ragged tensors, string tensors and traced values."""

from unittest import mock

import keras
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
    with case.raises(dc.ArgumentError, "differs between rank 0 and rank 1"):
        mean(tf.constant(x + np.float32(rt.rank)))
    case.close(mean(tf.constant(2 * x)), 2 * x.mean(), atol=1e-6)


def check_traced_strings_ragged_tensors_and_large_ids_are_compared_exactly(case):
    def fields(last):
        return tf.constant([*ids[:-1], last]), tf.constant([*map(str, ids[:-1]), str(last)])

    def total(numbers, texts):
        return sum(map(tf.reduce_sum, rt.shard_batch((numbers, tf.strings.to_number(texts, tf.int32)))))

    rt, ids = case.rt, [10**7] * 2 * case.rt.world_size
    same, odd = fields(ids[-1]), fields(ids[-1] + rt.rank)
    rt.distribute(keras.Sequential([keras.Input((2,)), keras.layers.Dense(600)]), dc.Plan(fsdp="data"))
    case.expect(int((traced := tf.function(total))(*same)) == 2 * sum(ids))
    for batch in ((odd[0], same[1]), (same[0], odd[1])):
        with case.raises(dc.ShardingError, "differs between ranks"):
            traced(*batch)
    rt.distribute({"w": tf.Variable(0.0)})
    for batch in (odd[1], tf.RaggedTensor.from_row_lengths(odd[0], [1] * len(ids))):
        with case.raises(dc.ArgumentError, "differs between rank 0 and rank 1"):
            tf.function(rt.shard_batch)(batch)


def check_sharding_is_refused_in_xla_and_in_a_dataset(case):
    rt, x = case.rt, tf.ones((2 * case.rt.world_size, 3))
    rt.distribute({"w": tf.Variable(0.0)})
    with case.raises(dc.UnsupportedError, "Shard it before"):
        tf.function(rt.shard_batch, jit_compile=True)(x)
    with case.raises(dc.UnsupportedError, "rt.shard_batches"):
        tf.data.Dataset.from_tensors(x).map(rt.shard_batch)


def check_a_batch_on_a_gpu_is_compared_beyond_its_sample(case):
    rt, size = case.rt, 6 * 3001
    rt.distribute({"w": tf.Variable(0.0)})
    training = type(rt._training)
    sample, sampled = training.sample, []

    def noted(*args):
        sampled.append(True)
        return sample(*args)

    def on_cpu(tensor):
        return tensor.shape.num_elements() != size

    with mock.patch.object(rt._ops, "on_cpu", on_cpu), mock.patch.object(training, "sample", noted):
        for dtype in (tf.bool, tf.uint8, tf.bfloat16, tf.float32, tf.int64):
            for shard in (rt.shard_batch, tf.function(rt.shard_batch, autograph=False)):
                sampled.clear()
                shard(tf.zeros(size, dtype))
                case.expect(sampled, "the batch was not taken for a GPU's")
                for place in (1, size - 2):  # The sample has every fifth element.
                    with case.raises(dc.ArgumentError, "differs between rank 0 and rank 1"):
                        shard(tf.cast(tf.one_hot(place, size) * rt.rank, dtype))
