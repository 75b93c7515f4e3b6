"""Hand-written steps on a sharded batch, against the same code on the whole batch without distcore."""

import logging

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import distcore as dc
from distcore.errors import ShardingError, UnsupportedError

ROWS, WIDTH = 6, 4
TOLERANCE = {"rtol": 2e-4, "atol": 2e-5}


def agrees(case, loss, note="", modes=None):
    """Compare a loss and its gradients, with respect to a weight and to the input."""

    def step(weight, x, labels):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = loss(tf.tanh(x @ weight), labels)
        return value, tape.gradient(value, [weight, x], unconnected_gradients="zero")

    start, x = (case.rng.normal(size=(rows, WIDTH)).astype(np.float32) for rows in (WIDTH, ROWS))
    labels = np.array([1, 2, 3, 0, 0, 1], np.int32)
    expected = step(tf.Variable(start), tf.constant(x), tf.constant(labels))
    weight = case.rt.distribute(tf.Variable(start))
    for run in modes(step) if modes else case.modes(step):
        case.close(run(weight, *case.rt.shard_batch((x, labels))), expected, note, **TOLERANCE)


def cross_entropy(labels, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def masked_mean(h, labels):
    mask = tf.cast(labels > 0, tf.float32)
    return tf.reduce_sum(cross_entropy(labels, h) * mask) / tf.reduce_sum(mask)


def counted(h, _):
    total = tf.reduce_sum(tf.reshape(h, (len(h), 2, -1)) ** 3)
    return total / len(h) + total / h.shape[0] ** 2 + total / tf.cast(tf.shape(h)[0] + tf.size(h), tf.float32)


LOSSES = {
    "masked mean": masked_mean,
    "division by the length": counted,
    "boolean mask": lambda h, labels: tf.reduce_mean(tf.boolean_mask(h, labels > 0)),
    "contrastive": lambda h, _: tf.reduce_mean(cross_entropy(tf.range(len(h)), h @ tf.transpose(h**2))),
    "extremes with ties": lambda h, _: tf.reduce_max(tf.minimum(h, 0.5) + 0 * h) - tf.reduce_min(h[:, 0]),
    "one for each row": lambda h, _: h[:, 0] * tf.reduce_mean(h),
}


def check_losses_are_those_of_the_whole_batch(case):
    for name, loss in LOSSES.items():
        agrees(case, loss, name)


def check_sizes_may_be_unknown_while_tracing(case):
    def dynamic(h, labels):
        rows = tf.shape(h)[0]
        h = tf.reshape(h, (rows, 2, 2)) + tf.cast(tf.range(rows), tf.float32)[:, None, None]
        return masked_mean(tf.reshape(h, (-1, WIDTH)), labels) + tf.reduce_sum(h[1:]) / tf.cast(
            rows, tf.float32
        )

    def relaxed(step):
        function = tf.function(step, reduce_retracing=True)
        other = case.rt.shard_batch((np.ones((2 * ROWS, WIDTH), np.float32), np.ones(2 * ROWS, np.int32)))
        return [lambda weight, *batch: [function(weight, *each) for each in (other, batch)][1]]

    def with_signature(step):
        specs = tf.TensorSpec((None, WIDTH)), tf.TensorSpec((None,), tf.int32)
        return [lambda weight, *batch: tf.function(lambda x, y: step(weight, x, y), specs)(*batch)]

    for modes in (relaxed, with_signature):
        agrees(case, dynamic, modes.__name__, modes)


def check_branches_loops_and_nested_functions(case):
    inner = tf.function(lambda h: (h - tf.reduce_mean(h, 0), tf.reduce_sum(h)))

    def loss(h, _):
        h, total = inner(h)
        h = tf.cond(total > 0, lambda: h * 2, lambda: h + tf.reduce_sum(h**2))
        state = tf.zeros((ROWS, WIDTH))
        for _ in tf.range(3):
            state = tf.sin(state + h) / tf.norm(state + h)
        return tf.reduce_sum(state * tf.map_fn(lambda row: row / tf.reduce_sum(row**2), h))

    agrees(case, loss)


def check_a_function_is_mapped_over_each_ranks_own_rows(case):
    def loss(h, _):
        by_row = tf.vectorized_map(lambda row: tf.sin(row) / tf.norm(row), h)
        by_column = tf.vectorized_map(tf.nn.softmax, tf.transpose(h))
        beyond = tf.map_fn(lambda row: tf.reduce_sum(h * row), h)
        return tf.reduce_sum(by_row * tf.transpose(by_column) * beyond[:, None])

    agrees(case, loss)
    seen = []
    tf.map_fn(lambda row: seen.append(row) or row, case.rt.shard_batch(np.arange(ROWS)))
    case.expect(len(seen) == ROWS // case.rt.world_size)


def check_a_gradient_penalty_and_custom_gradients(case):
    @tf.custom_gradient
    def clipped(h):
        return h - tf.reduce_mean(h), lambda gradient: tf.clip_by_norm(gradient, 0.1)

    def loss(h, _):
        with tf.GradientTape() as tape:
            tape.watch(h)
            scores = tf.sin(h - tf.reduce_mean(h**2, 0))
        return tf.reduce_mean((tf.norm(tape.gradient(scores, h), axis=1) - 1) ** 2)

    agrees(case, loss, "penalty")
    agrees(case, lambda h, _: tf.reduce_sum(clipped(h) ** 3), "custom")
    recomputed = tf.recompute_grad(lambda h: tf.nn.silu(h) / tf.reduce_sum(h**2) * h.shape[0])
    agrees(case, lambda h, _: tf.reduce_sum(recomputed(h) ** 2), "recomputed")


def check_python_reads_the_whole_batch(case):
    rt, values = case.rt, case.random((ROWS, WIDTH))
    x = rt.shard_batch(values)
    case.expect(x.shape == (ROWS, WIDTH) and len(x) == len(list(x)) == ROWS and "rank's rows" in repr(x))
    case.expect(float(tf.reduce_sum(x)) == values.sum() and np.mean(x) == values.mean())
    case.equal([x.numpy(), np.asarray(tf.identity(x)), rt.all_gather(x)], [values] * 3)
    metric = keras.metrics.Mean()
    metric.update_state(x)
    case.close(metric.result(), values.mean())
    with case.raises(ShardingError, r"batch.py:\d+: .* has 5 rows where the batch has 6"):
        x + tf.ones((5, WIDTH))
    with rt.per_rank():
        case.equal(tf.reduce_sum(x), np.split(values, rt.world_size)[rt.rank].sum())
        case.expect(len(x) == ROWS // rt.world_size)


def check_numbers_of_the_whole_batch_are_not_summed_over_ranks(case):
    rt = case.rt
    loss = weighted = count = 0
    for _ in range(3):
        x = rt.shard_batch(case.rng.normal(size=(ROWS, WIDTH)).astype("f"))
        loss += tf.reduce_mean(x).numpy()
        weighted += float(tf.reduce_max(x)) * len(x)
        count += len(x)
    for value in (loss, weighted, count, float(tf.reduce_min(x)), tf.constant([loss, count], tf.float32)):
        with case.raises(dc.ArgumentError, "whole batch already"):
            rt.all_reduce(value)
    case.close(rt.all_reduce(loss, "mean"), loss)


def check_work_on_rows_is_shared_and_a_large_gather_is_logged_once(case):
    rt, records = case.rt, []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("distcore").addHandler(handler)
    try:
        x = rt.shard_batch(np.ones((ROWS, 1 << 18), np.float32))
        for _ in range(2):
            rolled = tf.roll(x, 1, 0) + tf.reduce_sum(x)
    finally:
        logging.getLogger("distcore").removeHandler(handler)
    case.expect(len(records) == 1 and "batch.py:" in records[0] and "6 MiB" in records[0], str(records))
    with rt.per_rank():
        case.expect(len(rolled) == ROWS // rt.world_size)


def check_graph_gradients_and_functions_traced_earlier(case):
    def gradient(x):
        return tf.gradients(tf.reduce_sum(tf.sin(x @ weight)), weight)

    rt, x = case.rt, case.random((ROWS, WIDTH))
    weight, function = tf.Variable(case.random((WIDTH, 2)) / 8), tf.function(gradient)
    concrete = function.get_concrete_function(tf.TensorSpec((ROWS, WIDTH)))
    expected = concrete(x)
    rt.distribute(weight)
    for run in (function, concrete):
        case.close(run(rt.shard_batch(x)), expected, **TOLERANCE)
    with tf.GradientTape() as tape:
        outputs = rt.shard_batch(x) @ weight
    with case.raises(UnsupportedError, r"batch.py:\d+: The Jacobian"):
        tape.jacobian(outputs, weight)


def check_a_contrastive_loss_that_gathers_by_hand(case):
    def gradient(x, gather, offset):
        with tf.GradientTape() as tape:
            keys = gather(tf.tanh(x) @ weight)
            loss = tf.reduce_mean(cross_entropy(offset + tf.range(len(x)), x @ weight @ tf.transpose(keys)))
        return tape.gradient(loss, weight)

    rt, x = case.rt, case.random((ROWS, WIDTH)) / 8
    weight, offset = tf.Variable(np.eye(WIDTH, dtype=np.float32)), rt.rank * ROWS // rt.world_size
    expected = gradient(tf.constant(x), tf.identity, 0)
    rt.distribute(weight)
    case.close(gradient(rt.shard_batch(x), rt.all_gather, 0), expected, **TOLERANCE)
    with rt.per_rank():
        case.close(gradient(rt.shard_batch(x), rt.all_gather, offset), expected, **TOLERANCE)
    with case.raises(UnsupportedError, r"batch.py:\d+: .* differs between ranks"):
        gradient(rt.shard_batch(x), rt.all_gather, offset)


def check_batch_norm_leaves_padding_out(case):
    rt, x = case.rt, case.rng.normal(size=(5, 2, WIDTH)).astype(np.float32)
    alone = layers.BatchNormalization(momentum=0.5)
    expected = alone(x * 2, training=True)
    for mode in (lambda step: step, tf.function):
        norm = rt.distribute(layers.BatchNormalization(momentum=0.5))
        found = mode(lambda x, norm=norm: norm(x * 2, training=True))(rt.shard_batch(x, remainder="pad")[0])
        case.close([found[:5], norm.weights], [expected, alone.weights], **TOLERANCE)


def check_draws_differ_by_row_and_agree_for_the_step(case):
    def step(x):
        with tf.GradientTape():
            for_rows = [
                x + tf.random.normal(tf.shape(x)),
                x + keras.random.normal((len(x), 16)),
                x + generator.normal(x.shape),
                tf.nn.dropout(x + 1, 0.5) * 2.0 ** tf.range(16.0),
                x + tf.cast(tf.random.categorical(x, 16), tf.float32),
            ]
            for_all = [
                x + tf.random.uniform(()),
                x + keras.random.uniform((16,)),
                x + generator.normal((1, 16)),
            ]
            for _ in range(4):
                for_all.append(x + 1 if tf.random.uniform(()) > 0.5 else x)
        return for_rows, for_all

    rt = case.rt
    for seed in (0, rt.rank):
        for run in case.modes(step):
            keras.utils.set_random_seed(seed)
            generator = tf.random.Generator.from_seed(seed)
            for_rows, for_all = run(rt.shard_batch(np.zeros((ROWS, 16), np.float32)))
            distinct = [[len(np.unique(t.numpy(), axis=0)) for t in each] for each in (for_rows, for_all)]
            case.expect(distinct == [[ROWS] * 5, [1] * 7], f"seed {seed}: {distinct}")
    keras.utils.set_random_seed(0)


def check_draws_before_the_first_batch_serve_as_own_noise_and_as_common_data(case):
    with dc.init("tensorflow") as rt:
        keras.utils.set_random_seed(0)
        noisy = tf.data.Dataset.range(ROWS).shard(rt.world_size, rt.rank).map(lambda _: tf.random.normal(()))
        case.expect(len(np.unique(rt.all_gather(next(iter(noisy))))) == rt.world_size)
        model = rt.distribute(keras.Sequential([keras.Input((2,)), layers.Dense(3)]))
        draws = [draw((1, 2)) for draw in (keras.random.normal, tf.random.normal, tf.random.uniform)]
        for noise in (*draws, model(draws[1])):
            case.expect(len(np.unique(rt.all_gather(noise), axis=0)) == rt.world_size)
        data = tf.random.normal((ROWS, 2), stddev=3) + 1
        wanted = data.numpy()
        case.equal(rt.gather(rt.shard_batch(data)), wanted)


def check_a_step_on_draws_from_before_the_first_batch_is_refused_once_there_is_one(case):
    def step(model, draw):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(draw((4, 2)), training=True) ** 2)
        return tape.gradient(loss, model.trainable_variables)

    def distributed(rt):
        return rt.distribute(keras.Sequential([keras.Input((2,)), layers.Dropout(0.5), layers.Dense(3)]))

    x, refusal = np.ones((ROWS, 2), np.float32), r"batch.py:\d+: .* before the program's first batch"
    for mode, draw in ((lambda step: step, tf.random.normal), (tf.function, keras.random.normal)):
        with dc.init("tensorflow") as rt:
            mode(step)(model := distributed(rt), draw)
            with case.raises(UnsupportedError, refusal):
                rt.shard_batch(x)
            mode(step)(model, draw)
    with dc.init("tensorflow") as rt:
        step(model := distributed(rt), tf.ones)  # Dropout on each rank's own rows is right.
        noise = tf.function(lambda: tf.random.normal((4, 2)))()
        mixed = tf.matmul(rt.shard_batch(x), noise, transpose_b=True)
        case.expect(len(np.unique(mixed.numpy(), axis=0)) == 1)
        with case.raises(UnsupportedError, refusal):
            step(model, lambda _: noise)


def check_a_constant_that_differs_between_ranks_is_refused(case):
    def gradient(x, project, *arguments):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(project(x @ weight, *arguments) ** 2)
        return tape.gradient(loss, weight)

    def steady(h):
        return h @ common

    values, common = case.random((ROWS, WIDTH)), case.random((WIDTH, WIDTH))
    own = np.random.default_rng(case.rt.rank).normal(size=(WIDTH, WIDTH)).astype("f")
    tensor, variable, differs = tf.constant(own), tf.Variable(own), r"batch.py:\d+: .* differs between ranks"
    large = case.random((WIDTH, 9000))
    large[1, 4] += case.rt.rank
    uses = [
        (lambda h: h @ own,),
        (lambda h: h * tf.nn.softmax(tensor[:1]),),
        (lambda h: h @ variable,),
        (lambda h: (h @ large)[:, :WIDTH],),
        (lambda h: tf.reduce_mean(h, 0) - own[0],),
        (lambda h, given: h @ given, tensor),
    ]
    weight = tf.Variable(common)
    expected = gradient(tf.constant(values), steady)
    with dc.init("tensorflow") as rt:
        rt.distribute(weight)
        with case.raises(ShardingError, differs):
            tf.reduce_sum(rt.shard_batch(values) @ own)
        for run in case.modes(gradient):
            for _ in range(2):
                x = rt.shard_batch(values)
                if rt.rank == 0:
                    steady(x @ own)  # Work on rows alone is no collective.
                case.close(run(x, steady), expected, **TOLERANCE)
        for use in uses:
            for run in case.modes(gradient):
                with case.raises(ShardingError, differs):
                    run(rt.shard_batch(values), *use)


def check_a_value_that_differs_only_in_a_later_step_is_refused(case):
    def gradient(x, number, tensor, shift):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.roll(x @ weight, shift, 1) * number * tensor * variable * drawn() * 1.0)
        return tape.gradient(loss, weight)

    def drawn():
        return tf.ensure_shape(tf.numpy_function(lambda: np.float32(values["drawn"]), [], tf.float32), ())

    def step(run):
        variable.assign(values["variable"])
        number, tensor = float(values["number"]), tf.constant(values["tensor"], tf.float32)
        return run(rt.shard_batch(x), number, tensor, values["shift"])

    rt, x = case.rt, case.random((ROWS, WIDTH))
    weight, variable = rt.distribute(tf.Variable(tf.eye(WIDTH))), tf.Variable(1.0)
    values = dict.fromkeys(("number", "tensor", "variable", "drawn", "shift"), 1)
    for run in case.modes(gradient):
        for name in values:
            case.close(step(run), x.T @ np.ones_like(x), name)
            values[name] = 1 + rt.rank
            with case.raises(ShardingError, r"batch.py:\d+: .* differs between ranks"):
                step(run)
            values[name] = 1
    for scale in (1.0, 1.0, 1.0):
        case.close(tf.reduce_sum(rt.shard_batch(x) * scale), x.sum())
    with case.raises(ShardingError, "differs between ranks"):
        tf.reduce_sum(rt.shard_batch(x) * (scale + rt.rank))
    agreed = tf.function(lambda x, own: tf.reduce_sum(x * rt.broadcast(own)))
    case.close(agreed(rt.shard_batch(x), tf.constant(1.0 + rt.rank)), x.sum())


ALONG = [
    lambda h: tf.nn.softmax(h) * 3,
    lambda h: tf.cumsum(h, 1),
    lambda h: tf.concat([h[:, 1:], tf.sin(h[:, :1])], 1),
    lambda h: tf.reshape(tf.transpose(tf.reshape(h, (-1, 2, 2)), (0, 2, 1)), h.shape),
    lambda h: tf.stack(tf.unstack(h, axis=1)[::-1], -1),
    lambda h: tf.gather(h, tf.argsort(h), batch_dims=1),
    lambda h: tf.reduce_mean(tf.einsum("bi,bj->ibj", h, tf.cos(h)), 0),
    lambda h: tf.squeeze(tf.tile(h[:, None, None, ::2], (1, 1, 1, 2))),
    lambda h: tf.pad(h, ((0, 0), (1, 0)))[..., :-1] + tf.one_hot(tf.argmax(h, 1), WIDTH),
    lambda h: tf.where(h > 0, h, tf.zeros_like(h) + h**2),
    lambda h: tf.reshape(tf.reshape(h, [-1]) * tf.linspace(0.0, 1.0, ROWS * WIDTH), (ROWS, -1)),
]
ACROSS = [
    lambda h: (h - tf.reduce_mean(h, 0)) / (tf.math.reduce_std(h) + 1),
    lambda h: h + tf.roll(h, 1, 0),
    lambda h: h * h[::-1],
    lambda h: tf.nn.softmax(h @ tf.transpose(h)) @ h,
    lambda h: h @ tf.matmul(h, h, transpose_a=True) / len(h),
    lambda h: tf.cumsum(h, 0) / 2,
    lambda h: h - tf.reduce_max(h, 0) * tf.reduce_prod(h[:, 0]),
    lambda h: h + h[2] + tf.reduce_sum(tf.math.top_k(h[:, 0], 2).values),
    lambda h: tf.gather(h, tf.argsort(h[:, 1])),
    lambda h: tf.transpose(tf.nn.softmax(tf.transpose(h))),
    lambda h: tf.reshape(tf.transpose(h), h.shape),
    lambda h: tf.subtract(*tf.split(tf.sin(tf.concat([h, h * 2], 0)), 2)),
    lambda h: h * tf.reduce_logsumexp(h) + tf.math.unsorted_segment_sum(h, tf.range(ROWS) // 2, ROWS),
]


def check_random_programs_along_and_across_rows(case):
    """Every operation comes once, after others that the check's seed chooses."""
    operations = [*ALONG, *ACROSS]
    for program in np.split(case.rng.permutation(len(operations)), 4):

        def loss(h, labels, program=program):
            for index in program:
                h = operations[index](h)
            return masked_mean(h, labels)

        agrees(case, loss, f"operations {program}")
