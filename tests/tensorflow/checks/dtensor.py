"""What DTensor alone would refuse or get wrong under a plan that splits, against one device."""

import logging
import re

import keras
import numpy as np
import tensorflow as tf
from batch import ACROSS, ALONG, ROWS, TOLERANCE, WIDTH, masked_mean
from keras import layers

import distcore as dc
from distcore import Plan, ShardingSpec
from distcore.errors import ArgumentError, ShardingError, UnsupportedError

BY_ROWS = Plan({"data": -1}, {"w": ["data", "-"]})
"""As `fsdp` would lay out a weight that was not so small."""
BY_COLUMNS = Plan({"model": -1}, {"w": ["-", "model"]})
LABELS = np.array([1, 2, 3, 0, 0, 1], np.int32)


def agree(case, functions, modes, plans=(BY_ROWS, BY_COLUMNS)):
    """Compare each function's result, and a gradient through all of them. Return whether all was traced."""

    def step(weight, x, labels):
        were_eager.append(tf.executing_eagerly())
        with tf.GradientTape() as tape:
            h = tf.tanh(x @ weight)
            results = [function(h, labels) for function in functions]
            loss = tf.add_n([tf.reduce_sum(tf.sin(tf.cumsum(tf.reshape(each, [-1])))) for each in results])
        return results, tape.gradient(loss, weight)

    start, x = (case.rng.normal(size=(rows, WIDTH)).astype(np.float32) for rows in (WIDTH, ROWS))
    were_eager = []
    expected = step(tf.Variable(start), tf.constant(x), tf.constant(LABELS))
    for plan in plans:
        weight = case.rt.distribute({"w": start}, plan)["w"]
        for mode in modes:
            found = tf.nest.map_structure(np.asarray, mode(step)(weight, *case.rt.shard_batch((x, LABELS))))
            case.close(found, expected, str(plan), rtol=1e-3, atol=2e-4)
    return not any(were_eager[1:])


def eager(function):
    return function


def compiled(function):
    return tf.function(function, autograph=False)


def check_sharded_tensors_need_no_plan_to_be_right(case):
    array = case.random((ROWS, WIDTH))
    x = case.rt.shard(array, ShardingSpec(case.rt.mesh(rows=-1), ["rows"]))
    case.equal([x[::-1].numpy(), tf.where(x > 0).numpy()], [array[::-1], np.argwhere(array > 0)])


def check_random_programs_under_plans_that_split(case):
    operations = [*ALONG, *ACROSS]

    def run(program, h, labels):
        for index in program:
            h = operations[index](h)
        return masked_mean(h, labels)

    programs = np.split(case.rng.permutation(len(operations)), 4)
    agree(case, [lambda *given, program=program: run(program, *given) for program in programs], [tf.function])


def check_slices_of_every_kind(case):
    def random_slice(size):
        while True:
            ends = (None if end > size else int(end) for end in case.rng.integers(-size - 1, size + 4, 2))
            if range(size)[index := slice(*ends, int(case.rng.choice([-3, -2, -1, 1, 2, 3])))]:
                return index

    indices = [np.s_[::-1], np.s_[None, ..., ::-1], np.s_[-1, ::-2], np.s_[::2, None, 1]]
    indices += [(random_slice(ROWS), random_slice(WIDTH)) for _ in range(6)]
    slices = [lambda h, _, index=index: h[index] for index in indices]
    case.expect(agree(case, [*slices[:2], lambda h, labels: h[labels[1], ::-1]], [compiled]))
    agree(case, slices[2:], [compiled])
    agree(case, slices[:3], [eager])


def check_ops_that_need_other_layouts_are_still_compiled(case):
    functions = [
        lambda h, _: tf.pad(h, [[1, 1], [0, 2]]),
        lambda h, _: tf.tile(h, [2, 2]),
        lambda h, _: tf.matmul(h, h, transpose_b=True),
        lambda h, _: tf.math.top_k(h[:, 0], 3).values,
        lambda h, labels: tf.scatter_nd(labels[:, None], h, [ROWS, WIDTH]),
        lambda h, labels: tf.math.confusion_matrix(labels, tf.argmax(h, 1), WIDTH, dtype=tf.float32),
    ]
    case.expect(agree(case, functions, [compiled]))
    agree(case, functions, [eager], [BY_ROWS])


def check_a_step_that_cannot_be_compiled_runs_eagerly(case):
    sized = [lambda h, labels: h[labels > 1], lambda h, labels: tf.cast(tf.where(labels > 0), tf.float32)]
    agree(case, sized, [compiled], [BY_ROWS])
    for function in (
        lambda h, labels: h[labels[0] : labels[2]],
        lambda h, _: tf.cond(tf.reduce_mean(h) > 0, lambda: h**2, lambda: tf.abs(h)),
        lambda h, _: tf.map_fn(lambda row: row / tf.norm(row), h),
    ):
        agree(case, [function], [compiled], [BY_ROWS])
    x = case.random((ROWS, WIDTH))
    records, handler = [], logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("distcore").addHandler(handler)
    first = compiled(lambda x, count: x[:count])
    for count in (2, 4):
        case.equal(first(case.rt.shard_batch(x), tf.constant(count)).numpy(), x[:count])
    logging.getLogger("distcore").removeHandler(handler)
    case.expect(len(records) == 1 and re.search(r"dtensor.py:\d+: .* runs eagerly", records[0]))
    concrete = compiled(lambda x: x[: tf.cast(x[0, 0], tf.int32)]).get_concrete_function(tf.constant(x))
    with case.raises(UnsupportedError, r"dtensor.py:\d+: DTensor cannot compile.*end or the step"):
        concrete(case.rt.shard_batch(x))
    signed = tf.function(lambda x: (x[::-1], tf.where(x > 0)), [tf.TensorSpec((None, WIDTH))])
    case.equal([each.numpy() for each in signed(case.rt.shard_batch(x))], [x[::-1], np.argwhere(x > 0)])


def check_a_step_changes_ordinary_variables_once_and_before_it_returns(case):
    def step(x):
        mean.update_state(x)
        sums.assign_add(tf.reduce_sum(x, 0) * factor)

    case.rt.distribute({"w": np.ones((WIDTH, WIDTH), np.float32)}, BY_ROWS)
    for run in (step, tf.function(step)):
        mean, sums, factor = keras.metrics.Mean(), tf.Variable(tf.zeros(WIDTH)), tf.Variable(0.0)
        for value in (1.0, 2.0, 3.0):
            factor.assign(value)
            run(case.rt.shard_batch(np.full((12, WIDTH), value, np.float32)))
        case.equal([mean.count.numpy(), mean.result().numpy()], [np.float32(36), np.float32(2)])
        case.equal(sums.numpy(), np.full(WIDTH, 12 * 14, np.float32))


def check_an_ordinary_value_that_differs_between_ranks_is_refused(case):
    def step(run, number=1.0, tensor=1.0, variable=1.0):
        teacher.assign(tf.fill([WIDTH], variable))
        return run(rt.shard_batch(x), number, tf.constant(tensor)).numpy()

    def total(x, number, tensor):
        return tf.reduce_sum(x * number * tensor * teacher)

    rt, x, teacher = case.rt, case.random((ROWS, WIDTH)), tf.Variable(tf.ones(WIDTH))
    rt.distribute({"w": np.ones((WIDTH, WIDTH), np.float32)}, BY_ROWS)
    for run in (total, compiled(total)):
        for name in ("number", "tensor", "variable"):
            case.close(step(run), x.sum(), name)
            with case.raises(ShardingError, "differs between ranks"):
                step(run, **{name: 1.0 + rt.rank})
    teacher.assign(tf.ones(WIDTH))
    loss = total(rt.shard_batch(x), 1.0, 1.0)
    if rt.rank == 0:  # A replicated tensor needs no other rank.
        case.close((loss / 2).numpy(), x.sum() / 2)
    case.close(step(total), x.sum())


def check_a_function_that_holds_replaced_storage_is_refused(case):
    rt, weights = case.rt, [tf.Variable(tf.ones((ROWS, WIDTH))) for _ in range(2)]
    wrapper = rt.wrap(weights[1])
    norms = [compiled(lambda i=i: tf.reduce_sum(weights[i] ** 2)) for i in range(2)]
    case.expect([float(norm()) for norm in norms] == [ROWS * WIDTH] * 2)
    rt.distribute({"w": weights[0]}, BY_ROWS)
    wrapper.reshard(ShardingSpec(rt.mesh(rows=-1), ["rows"]))
    for norm in norms:
        with case.raises(ArgumentError, "Make the function anew"):
            norm()


def check_eager_draws_differ_by_row_and_agree_between_ranks(case):
    rt = case.rt
    rt.distribute({"w": np.ones((WIDTH, WIDTH), np.float32)}, BY_ROWS)
    keras.utils.set_random_seed(rt.rank)
    x, generator = rt.shard_batch(np.ones((ROWS, 32), np.float32)), keras.random.SeedGenerator(rt.rank)
    for drawn in (
        tf.nn.dropout(x, 0.5),
        x + tf.random.normal(tf.shape(x)),
        x * keras.random.uniform((tf.shape(x)[0], 1), seed=generator),
        tf.random.categorical(x, 8),
    ):
        case.expect(len(np.unique(drawn.numpy(), axis=0)) == ROWS)
        case.equal(rt.all_gather(drawn.numpy()[None]), np.stack([drawn.numpy()] * rt.world_size))
    keras.utils.set_random_seed(0)


def check_keras_takes_a_sharded_batch_and_trains_what_feeds_a_recurrent_layer(case):
    def run(distribute, shard):
        keras.utils.set_random_seed(0)
        stack = [
            layers.Embedding(6, 4, mask_zero=True, name="words"),
            layers.LSTM(2),
            layers.Dense(1, "sigmoid"),
        ]
        model = distribute(keras.Sequential([keras.Input((3,), dtype="int32"), *stack]))
        model.compile("sgd", "binary_crossentropy", metrics=[keras.metrics.BinaryIoU(name="iou")])
        history = model.fit(shard(x), shard(y), shuffle=False, verbose=0).history
        return history, model.get_weights(), model.predict(shard(x), verbose=0)

    x, y = case.rng.integers(0, 5, (ROWS, 3), dtype=np.int32), (LABELS[:, None] > 0).astype(np.float32)
    expected, plan = run(eager, eager), Plan({"data": -1}, {"words.embeddings": ["data", "-"]})
    case.close(run(lambda model: case.rt.distribute(model, plan), case.rt.shard_batch), expected, **TOLERANCE)


def check_numbers_of_a_batch_under_a_plan_are_not_summed_over_ranks(case):
    rt = case.rt
    rt.distribute(tf.Variable(tf.ones((64, 32))), dc.Plan(fsdp="data"))
    x = rt.shard_batch(case.random((12, 32)))
    for value in (len(x), float(tf.reduce_mean(x)) * 3):
        with case.raises(dc.ArgumentError, "whole batch already"):
            rt.all_reduce(value)
