"""Keras's `fit` and `evaluate` in a job, against the same calls on a model that is not distributed."""

import csv
import os
import shutil
import tempfile
import weakref

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from last_steps import STEPS, errors_at_close, expect_a_refused_save

from distcore import DriftError, Plan
from distcore.errors import ArgumentError, ShardingError, UnsupportedError

TOLERANCE = {"rtol": 5e-4, "atol": 2e-5}
FSDP = Plan(fsdp="data")


def agrees(case, make, data, plans=(None,), **options):
    """Compare the history, an evaluation and the weights. `make` returns a compiled model."""

    def run(distribute):
        keras.utils.set_random_seed(0)
        model = distribute(make())
        history = model.fit(*data, shuffle=False, verbose=0, **options).history
        options.pop("class_weight", None)
        return history, model.evaluate(*data, verbose=0, **options), model.get_weights()

    given = dict(options)
    expected = run(eager)
    for plan in plans:
        options.update(given)
        case.close(
            run(lambda model, plan=plan: case.rt.distribute(model, plan)), expected, str(plan), **TOLERANCE
        )


def eager(model):
    """Keras's traced steps weigh the loss of each output wrongly once they have seen two sizes of batch."""
    model.run_eagerly = True
    return model


def padded_tokens(case, rows):
    tokens = case.rng.integers(1, 9, (rows, 5), dtype=np.int32)
    tokens[rows // 3 :, 2:] = 0
    return tokens


class Encoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True
        self.positions, self.recurrent = layers.Embedding(5, 4), layers.SimpleRNN(4, return_sequences=True)
        self.recurrent.supports_masking = True

    def call(self, x, mask=None):
        return self.recurrent(x + self.positions(ops.arange(x.shape[1])), mask=mask)


def check_a_masked_loss_with_embeddings_and_a_recurrent_layer(case):
    def make():
        model = keras.Sequential([keras.Input((5,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True)])
        model.add(Encoder())
        model.add(layers.Dense(3, "softmax"))
        model.compile(
            keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", weighted_metrics=["acc"]
        )
        return model

    tokens = padded_tokens(case, 13)  # The last batch has one row.
    agrees(case, make, (tokens, tokens % 3), batch_size=6)


class Mixing(layers.Layer):
    def call(self, h):
        self.add_loss(ops.sum(h**2) * 0.01)
        return h - ops.mean(h, 0) / 2


class MaxError(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="max_error")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y, predicted, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y - predicted))))

    def result(self):
        return self.worst


def check_losses_and_metrics_over_the_whole_batch(case):
    def make():
        x = keras.Input((32,))
        h = Mixing()(layers.Dense(32, "tanh")(x))
        model = keras.Model(x, [layers.Dense(2, "sigmoid", name=name)(h) for name in "abc"])
        losses = [
            keras.losses.Dice(),
            keras.losses.MeanSquaredError("sum"),
            keras.losses.BinaryCrossentropy(reduction="mean_with_sample_weight"),
        ]
        model.compile("sgd", losses, metrics=[[MaxError()], [], []])
        return model

    x, y = case.rng.normal(size=(11, 32)).astype("f"), (case.rng.random((11, 2)) < 0.4).astype("f")
    weights = case.rng.random(11).astype("f")
    agrees(
        case,
        make,
        (x, [y] * 3),
        (None, FSDP),
        batch_size=6,
        sample_weight=[np.ones(11, "f"), weights, weights],
    )


class Logging(keras.Sequential):
    def __init__(self, stack):
        super().__init__(stack)
        self.tracker = keras.metrics.Mean(name="tracked")

    def test_step(self, data):
        self.tracker.update_state(ops.max(data[0]))
        return {"largest": self.tracker.result(), "rows": ops.sum(ops.ones_like(data[1]))}


def check_class_weights_a_custom_step_and_a_dataset_that_all_ranks_have(case):
    def make():
        model = Logging([keras.Input((3,)), layers.Dense(1, "sigmoid")])
        model.compile("sgd", "binary_crossentropy", metrics=[keras.metrics.TruePositives(name="hits")])
        return model

    x = case.rng.normal(size=(12, 3)).astype("f")
    data = tf.data.Dataset.from_tensor_slices((x, (x[:, :1] < 0.3).astype("f"))).batch(6)
    agrees(case, make, (data,), class_weight={0: 1.0, 1: 5.0})


class Augmenting(keras.utils.PyDataset):
    def __init__(self, x, seed):
        super().__init__()
        self.x, self.seed, self.order = x, seed, np.random.default_rng(seed).permutation(len(x))

    def __len__(self):
        return len(self.x) // 6

    def __getitem__(self, index):
        rows = self.x[self.order[6 * index :][:6]]
        return rows + np.random.default_rng(self.seed).normal(size=(6, 3)).astype("f"), rows


class Counting(keras.metrics.Sum):
    def update_state(self, y, predicted, sample_weight=None):
        super().update_state(y)


def counting_model(rt):
    """Its metric is the sum of the labels that it has seen."""
    model = rt.distribute(keras.Sequential([keras.Input((3,)), layers.Dense(3)]))
    model.compile("sgd", "mse", metrics=[Counting(name="counting")], run_eagerly=True)
    return model


def noisy(rows):
    return rows + tf.random.normal(tf.shape(rows)), rows


def check_batches_that_differ_are_refused_unless_proved_to_be_shares(case):
    def generated(rows):
        for batch in np.split(rows, len(rows) // 6):
            yield batch + own_rng.normal(size=(6, 3)).astype("f"), batch

    def from_generator(rows):
        specs = (tf.TensorSpec((None, 3)),) * 2
        return tf.data.Dataset.from_generator(lambda: generated(rows), output_signature=specs)

    rt, x = case.rt, case.rng.normal(size=(36, 3)).astype("f")
    rank, size, own_rng = rt.rank, rt.world_size, np.random.default_rng(rt.rank)
    model, shuffled = counting_model(rt), own_rng.permutation(x)
    rows, numbers = tf.data.Dataset.from_tensor_slices(x), tf.data.Dataset.range(36)
    tf.random.set_seed(None)
    datasets = [
        rows.shuffle(36, seed=rank).shard(size, rank),
        rows.shuffle(36).shard(size, rank),
        rows.filter(lambda _: tf.random.uniform(()) < 0.9).shard(size, rank),
        tf.data.Dataset.from_tensor_slices(shuffled).shard(size, rank),
        rows.shard(size, rank).concatenate(rows),
        # These are shares, of which rank 0's batches would be only a part.
        rows.skip(6 * rank),
        numbers.filter(lambda n: n % size == rank).map(lambda i: tf.gather(x, i)),
        numbers.take(6).map(lambda i: tf.gather(x, 6 * rank + i)),
    ]
    inputs = [(each.batch(6).map(noisy),) for each in datasets]
    inputs += [(Augmenting(x, rank),), (generated(x),), (from_generator(x),)]
    inputs += [(shuffled[:24] / 2, shuffled[:24]), (x + own_rng.normal(size=x.shape).astype("f"), x)]
    for data in inputs:
        with case.raises(ArgumentError, "nothing proves.*seed.*rt.shard_batches"):
            model.fit(*data, verbose=0, shuffle=False)
    shares = [rows.shard(size, rank).shuffle(36), rows.shuffle(36, seed=1).shard(size, rank)]
    shares += [rows.map(noisy).shard(size, rank).enumerate().map(lambda _, pair: pair[1])]
    for index, data in enumerate(shares):
        case.close(model.evaluate(data.batch(6).map(noisy), verbose=0)[1], x.sum(), str(index), **TOLERANCE)
    declared = rt.shard_batches(lambda _: Augmenting(x[rank::size], rank))
    case.close(model.evaluate(declared, verbose=0)[1], x.sum(), **TOLERANCE)


def check_shares_of_a_shuffle_never_overlap(case):
    def share(seed=1, passes=1):
        shuffled = rows.shuffle(len(x), seed=seed)
        shuffled = shuffled if passes == 1 else shuffled.repeat(passes)
        return shuffled.shard(rt.world_size, rt.rank).batch(6).map(lambda y: (y, y))

    def peek(data):
        if rt.rank == 0:
            next(iter(data))
        return data

    def total(data):
        return model.evaluate(data, verbose=0)[1]

    rt, x = case.rt, case.rng.normal(size=(36, 3)).astype("f")
    model, rows = counting_model(rt), tf.data.Dataset.from_tensor_slices(x)
    tf.random.set_seed(None)
    for passes in (1, 2):
        data = share(passes=passes)
        for source in (data, rt.shard_batches(lambda _, data=data: data), data):
            case.close(total(source), passes * x.sum(), **TOLERANCE)
    data, further = share(), share(passes=2)
    list(further.take(1 if rt.rank else -1))  # One pass each, but rank 0 has drawn a second order.
    peeking = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: peek(data))
    for run in (
        lambda: total(peek(share())),
        lambda: total(further),
        lambda: model.fit(data, epochs=2, verbose=0, shuffle=False, callbacks=[peeking]),
        lambda: list(rt.shard_batches(lambda _: peek(share()))),
        lambda: list(rt.shard_batches(lambda _: share(None))),
        lambda: list(rt.shard_batches(lambda _: share(rt.seed(0)).as_numpy_iterator())),
    ):
        with case.raises(ArgumentError, "shares would overlap"):
            run()


def check_shares_of_a_repeated_shuffle_have_the_order_of_one_device(case):
    def shuffled():
        return tf.data.Dataset.range(12).shuffle(4, seed=2).shuffle(12, seed=1).repeat(2)

    rt, whole = case.rt, shuffled()
    rt.distribute({"w": tf.Variable(0.0)})
    share = shuffled().shard(rt.world_size, rt.rank).batch(1)
    for _ in range(3):
        found = [rt.gather(batch) for batch in rt.shard_batches(lambda _: share)]
        case.expect(np.concatenate(found).tolist() == list(whole.as_numpy_iterator()))


def check_padding_from_shard_batch_is_left_out(case):
    def run(model, batch):
        found = [model.train_on_batch(*batch), model.evaluate(*batch[:2], sample_weight=batch[2], verbose=0)]
        history = model.fit(*batch[:2], validation_data=batch, shuffle=False, verbose=0).history
        return *found, history, model.evaluate((batch for _ in range(2)), verbose=0), model.get_weights()

    rt, x = case.rt, case.rng.normal(size=(7, 36)).astype("f")
    expected = run(eager(wide_model()), (x, x, np.ones(7, "f")))
    for plan in (FSDP, None):
        model = rt.distribute(wide_model(), plan)
        pair, mask = rt.shard_batch((x, x), "pad")
        case.close(run(model, (*pair, mask)), expected, str(plan), **TOLERANCE)


def check_a_dataset_that_all_ranks_have_gives_the_batches_of_rank_0(case):
    def parsed(line):
        return tf.strings.to_number(tf.strings.split(line)), line

    rt, x = case.rt, case.rng.normal(size=(36, 3)).astype("f")
    keras.utils.set_random_seed(rt.rank)
    model, noise = counting_model(rt), layers.GaussianNoise(1.0)
    rows = tf.data.Dataset.from_tensor_slices(x)
    for data in (rows.map(lambda y: y / 2).map(noisy), rows.map(lambda x: (noise(x, training=True), x / 2))):
        history = model.fit(data.shuffle(36).batch(8), epochs=2, verbose=0, shuffle=False).history
        case.close(history["counting"], [x.sum() / 2] * 2, **TOLERANCE)

    class Reading(keras.Model):
        def test_step(self, data):
            seen.append((data[0].to_list(), data[1].numpy().tolist()))
            return {}

    lines, seen = [" ".join(["1"] * count).encode() for count in range(1, 13)], []
    reader = rt.distribute(Reading())
    reader.compile(run_eagerly=True)
    reader.evaluate(tf.data.Dataset.from_tensor_slices(lines).shuffle(12).batch(4).map(parsed), verbose=0)
    found = [(len(values), line) for batch in seen for values, line in zip(*batch, strict=True)]
    case.expect(sorted(found) == list(enumerate(lines, 1)), str(found))


def check_the_numbers_in_logs_are_not_summed_over_ranks(case):
    def refused(value):
        with case.raises(ArgumentError, "whole batch already"):
            rt.all_reduce(value)

    def hook(_, logs):
        refused(logs["loss"])

    rt, x = case.rt, case.rng.normal(size=(12, 3)).astype("f")
    model = counting_model(rt)
    history = model.fit(
        x, x, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=hook)]
    ).history
    refused(model.train_on_batch(x, x)[0])
    loss = model.evaluate(x, x, verbose=0)[0]
    for value in (history["loss"][0], loss * 12):
        refused(value)
    case.close(rt.all_reduce(loss, "mean"), loss)


def check_weights_that_come_late(case):
    def changed(model):
        keras.utils.set_random_seed(case.rt.rank if model in distributed else 0)
        model.layers[0].enable_lora(2)
        model.add(layers.Dense(2))
        return model

    def trained(model):
        changed(model).compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
        model.fit(x, x[:, :2], batch_size=6, shuffle=False, verbose=0)
        return model.get_weights()

    def make():
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((3,)), layers.Dense(4)])

    rt, x = case.rt, case.rng.normal(size=(12, 3)).astype("f")
    distributed = [rt.distribute(make()) for _ in range(2)]
    case.close(trained(distributed[0]), trained(make()), **TOLERANCE)
    model = changed(distributed[1])
    with tf.GradientTape() as tape:
        loss = model(rt.shard_batch(x))
    with case.raises(ArgumentError, "has gained the weight"):
        tape.gradient(loss, model.trainable_variables)
    rt.distribute(model)  # The remedy works, and the difference is not reported again.
    case.equal(tf.reduce_sum(rt.shard_batch(np.ones(12, "f"))), np.float32(12))


def wide_model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((36,)), layers.Dense(36)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
    return model


def shared_folder(rt):
    folder = os.path.join(tempfile.gettempdir(), f"keras-checks-{int(rt.broadcast(os.getpid()))}")
    os.makedirs(folder, exist_ok=True)
    return folder


def check_callbacks_that_write_and_restore_files(case):
    def stop(epoch, _):
        if epoch == 2:
            raise InterruptedError

    def fit(plan, has_files, *more):
        files = [
            keras.callbacks.BackupAndRestore(f"{folder}/backup"),
            keras.callbacks.ModelCheckpoint(f"{folder}/last.weights.h5", save_weights_only=True, save_freq=1),
            keras.callbacks.CSVLogger(f"{folder}/log.csv", append=True),
        ]
        model = rt.distribute(wide_model(), plan)
        model.fit(x, x, epochs=3, shuffle=False, verbose=0, callbacks=[*more, *files * has_files])
        return model

    rt, x = case.rt, case.rng.normal(size=(6, 36)).astype("f")
    alone = eager(wide_model())
    losses = alone.fit(x, x, epochs=3, shuffle=False, verbose=0).history["loss"]
    for plan, has_files in ((None, True), (FSDP, rt.rank == 0)):
        folder = shared_folder(rt)
        with case.raises(InterruptedError):
            fit(plan, has_files, keras.callbacks.LambdaCallback(on_epoch_begin=stop))
        resumed, saved = fit(plan, has_files), wide_model()
        saved.optimizer.build(saved.trainable_variables)
        saved.load_weights(f"{folder}/last.weights.h5")
        case.close([resumed.get_weights(), saved.get_weights()], [alone.get_weights()] * 2, **TOLERANCE)
        with open(f"{folder}/log.csv") as log:
            case.close([float(row["loss"]) for row in csv.DictReader(log)], losses, str(plan), **TOLERANCE)
        rt.barrier()
        shutil.rmtree(folder, ignore_errors=True)
        rt.barrier()


def check_callbacks_that_change_only_one_rank_are_noticed(case):
    rt, x = case.rt, case.rng.normal(size=(6, 36)).astype("f")
    slowing = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / (epoch + 1))
    restoring = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    for plan, callback, message in (
        (None, restoring, "kernel.* at the end of fit"),
        (FSDP, slowing, "learning_rate differs .* at the start of an epoch"),
    ):
        model = rt.distribute(wide_model(), plan)
        with case.raises(DriftError, message):
            model.fit(x, x, epochs=2, verbose=0, callbacks=[callback] * (rt.rank == 0))


def check_a_learning_rate_that_one_rank_changes_is_noticed(case):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    rt = case.rt
    for plan, run in ((None, step), (None, tf.function(step)), (FSDP, tf.function(step))):
        model, optimizer = rt.distribute(wide_model(), plan), keras.optimizers.SGD(0.1)
        batch = rt.shard_batch(np.ones((6, 36), "f"))
        run(batch)
        if rt.rank == 0:
            optimizer.learning_rate = 0.05
        with case.raises(DriftError, "learning_rate differs between rank 0 and rank 1 in a step"):
            run(batch)


def check_a_change_in_the_last_steps_is_noticed_and_one_after_them_is_allowed(case):
    def train(rt, when, plan=None, steps=STEPS):
        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

        model, optimizer = rt.distribute(wide_model(), plan), keras.optimizers.SGD(0.1)
        for number in range(1, steps + 2):
            if number == when and rt.rank == 0:
                model.weights[0].assign(np.ones((36, 36), "f"))
            if number <= steps:
                step(rt.shard_batch(np.ones((6, 36), "f")))
        return model

    def drop(rt):
        model = weakref.ref(train(rt, STEPS))
        keras.backend.clear_session()
        case.expect(model() is None)

    case.expect(errors_at_close(case, lambda rt: train(rt, STEPS)) > 0)
    case.expect(errors_at_close(case, drop) > 0)
    case.expect(errors_at_close(case, lambda rt: train(rt, STEPS + 1)) == 0)
    with case.raises(DriftError, "number of writes to the sharded .*kernel.* in a step"):
        train(case.rt, 2, FSDP)
    expect_a_refused_save(case, case.rt, train(case.rt, 2, FSDP, steps=1), "number of writes to the sharded")


def check_operators_do_not_swallow_errors(case):
    rt = case.rt
    model = rt.distribute(wide_model(), FSDP)
    rows = model(rt.shard_batch(np.ones((6, 36), "f")))
    for left in (rows, model.weights[0].value):
        with case.raises(ShardingError, "differs between ranks"):
            left * np.full(36, rt.rank, "f")


def check_a_sharded_model_exports_ordinary_variables(case):
    rt, x = case.rt, case.rng.normal(size=(6, 36)).astype("f")
    model, folder = rt.distribute(wide_model(), FSDP), shared_folder(rt)
    model.export(f"{folder}/model", verbose=False)
    loaded = tf.saved_model.load(f"{folder}/model")
    case.expect(not any(map(rt.backend.ops.is_global, loaded.variables)))
    with open(f"{folder}/model/saved_model.pb", "rb") as graph:
        case.expect(b"Relayout" not in graph.read())
    case.close([loaded.serve(x), model(rt.shard_batch(x))], [wide_model()(x)] * 2, **TOLERANCE)
    holder = tf.Module()
    holder.kernel = model.weights[0].value
    with case.raises(UnsupportedError, "export on every rank"):
        tf.saved_model.save(holder, f"{folder}/other{rt.rank}")
    rt.barrier()
    shutil.rmtree(folder, ignore_errors=True)


def check_draws_and_padding_under_a_plan_that_splits(case):
    def step(x, weight):
        noise = keras.random.normal(x.shape)
        return x + noise, x + keras.random.uniform(()), x + weight

    rt, x = case.rt, case.rng.normal(size=(5, 36)).astype("f")
    alone, norm = (layers.BatchNormalization(momentum=0.5) for _ in range(2))
    norm.build(x.shape)
    rt.distribute([norm, wide_model()], FSDP)
    for run in case.modes(lambda x: norm(x * 2, training=True)):
        found = rt.gather(run(rt.shard_batch(x, remainder="pad")[0]))
        case.close([found[:5], norm.get_weights()], [alone(x * 2, training=True), alone.weights], **TOLERANCE)
    for run in case.modes(step):
        keras.utils.set_random_seed(rt.rank)
        results = run(rt.shard_batch(np.zeros((6, 4), "f")), tf.random.uniform(()))
        distinct = [len(np.unique(rt.gather(each), axis=0)) for each in results]
        case.expect(distinct == [6, 1, 1], str(distinct))


def check_two_models_under_different_plans(case):
    def gradient(model, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x) ** 2)
        return tape.gradient(loss, model.trainable_variables)

    rt, x = case.rt, case.rng.normal(size=(6, 36)).astype("f") / 4
    expected = gradient(wide_model(), x), eager(wide_model()).evaluate(x, x, verbose=0)
    replicated = rt.distribute(wide_model())
    rows = rt.shard_batch(x)
    sharded = rt.distribute(wide_model(), FSDP)
    for model, batch in ((replicated, rows), (sharded, rows), (replicated, rt.shard_batch(x))):
        case.close(gradient(model, batch), expected[0], **TOLERANCE)
        case.close(model.test_on_batch(batch, batch), expected[1], **TOLERANCE)
    with case.raises(UnsupportedError, "sharded for the latest plan"):
        tf.function(gradient)(sharded, rows)
