"""Training loops, against the same code on the whole batch with a model that is not distributed."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from distcore.errors import ArgumentError, MismatchError

ROWS = 12
TOLERANCE = {"rtol": 1e-4, "atol": 1e-6}


def classifier(seed, *, built=True):
    def start(offset):
        return keras.initializers.RandomNormal(stddev=0.5, seed=seed + offset)

    stack = [
        layers.Dense(4, "tanh", kernel_initializer=start(0)),
        layers.Dense(1, "sigmoid", True, start(50)),
    ]
    return keras.Sequential([keras.Input((3,))] * built + stack)


class Lazy(keras.Model):
    """Has no `build`, so its layers make their variables in the middle of the first call."""

    def __init__(self, seed):
        super().__init__()
        self.first, self.second = classifier(seed, built=False).layers

    def call(self, x):
        return self.second(self.first(x))


def samples(case, rows=ROWS):
    x = case.rng.normal(size=(rows, 3)).astype(np.float32)
    return x, (x.sum(1, keepdims=True) + case.rng.normal(size=(rows, 1)) > 0).astype(np.float32)


def square_error(model, x, y):
    return tf.reduce_mean((model(x) - y) ** 2)


def check_a_tape_loop_with_clipping_and_a_later_optimizer(case):
    def train(model, mode, batch):
        optimizer = keras.optimizers.Adam(0.1)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = square_error(model, x, y)
            gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_variables), 0.01)
            optimizer.apply(gradients, model.trainable_variables)

        run = mode(step)
        for _ in range(3):
            run(*batch)
        return model.weights

    rt, batch = case.rt, samples(case)
    expected = train(classifier(0), lambda step: step, batch)
    for mode in (lambda step: step, tf.function):
        for model in (classifier(rt.rank), classifier(rt.rank, built=False), Lazy(rt.rank)):
            case.close(train(rt.distribute(model), mode, rt.shard_batch(batch)), expected, **TOLERANCE)


def check_a_module_updated_by_hand(case):
    class Line(tf.Module):
        def __init__(self, start):
            self.slope = tf.Variable(tf.fill([3, 1], start))

    def step(model, x, y, mean):
        x = tf.convert_to_tensor(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = mean((tf.recompute_grad(lambda x: x @ model.slope)(x) - y) ** 2)
        slope, inputs = tape.gradient(loss, [model.slope, x])
        model.slope.assign_sub(slope)
        return inputs

    rt, batch = case.rt, samples(case)
    reference = Line(1.0)
    inputs = step(reference, *batch, tf.reduce_mean)
    for run in case.modes(lambda model, batch: step(model, *rt.shard_batch(batch), rt.mean)):
        model = rt.distribute(Line(1.0 + rt.rank))
        case.close(run(model, batch), inputs, **TOLERANCE)
        case.close(model.slope, reference.slope, **TOLERANCE)
    model.late = tf.Variable(1.0)
    with case.raises(ArgumentError, "after it was distributed"):
        rt.value_and_grad(lambda model: model.late * 2)(model)
    with case.raises(ArgumentError, "no variables yet"):
        rt.distribute(tf.Module())


def check_a_loss_that_contains_gradients(case):
    def penalised(model, x, y):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = square_error(model, x, y)
            loss += tf.linalg.global_norm(inner.gradient(loss, model.trainable_variables))
        return outer.gradient(loss, model.trainable_variables)

    rt, batch = case.rt, samples(case)
    model = rt.distribute(classifier(rt.rank))
    for run in case.modes(penalised):
        case.close(run(model, *rt.shard_batch(batch)), penalised(classifier(0), *batch), **TOLERANCE)


def check_missing_and_sparse_gradients(case):
    rt = case.rt
    some, never, table = rt.distribute([tf.ones(2), tf.ones(2), tf.ones((4, 1))])

    def gradients(use_some):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, [0, 0, rt.rank]))
            if use_some:
                loss += tf.reduce_sum(some)
        return tape.gradient(loss, {"some": some, "never": never, "table": table})

    rows = (np.arange(4)[:, None] < rt.world_size) / rt.world_size + [[2], [0], [0], [0]]
    for run in case.modes(gradients):
        found = run(tf.constant(rt.rank == 1))
        case.expect(found["never"] is None)
        case.expect(isinstance(found["table"], tf.IndexedSlices))
        case.close(found, {"some": np.full(2, 1 / rt.world_size), "table": rows})


def check_a_gradient_traced_on_some_ranks_only_is_an_error(case):
    used, other = case.rt.distribute([tf.ones(2), tf.ones(2)])

    @tf.function
    def gradients():
        with tf.GradientTape() as tape:
            loss = used * other if case.rt.rank == 0 else used * 2
        return tape.gradient(loss, [used, other])

    if case.rt.rank == 0:
        gradients()
    else:
        with case.raises(tf.errors.InvalidArgumentError, "gradient on other ranks"):
            gradients()


def check_value_and_grad(case):
    def loss_and_more(model, x, y):
        loss = square_error(model, x, y)
        return loss, {"double": 2 * loss, "outputs": model(x)}

    rt, batch = case.rt, samples(case)
    reference, model = classifier(0), classifier(0)
    with tf.GradientTape() as tape:
        loss, aux = loss_and_more(reference, *batch)
    expected = (loss, aux), tape.gradient(loss, reference.trainable_variables)
    for run in case.modes(rt.value_and_grad(loss_and_more, has_aux=True)):
        case.close(run(model, *rt.shard_batch(batch)), expected, **TOLERANCE)
    with case.raises(ArgumentError, "floating scalar"):
        rt.value_and_grad(lambda model, x: model(x))(model, batch[0])


def check_optimizer_state_and_random_state(case):
    rt = case.rt
    model, optimizer = classifier(0), keras.optimizers.SGD(momentum=0.9)
    if rt.rank == 0:
        optimizer.apply([tf.ones_like(v) for v in model.trainable_variables], model.trainable_variables)
    rt.distribute(model, optimizer=optimizer)
    case.equal(optimizer.iterations, np.int64(1))
    case.close(optimizer.momentums[1], np.full(4, -0.01))
    dropout = rt.distribute(layers.Dropout(0.5, seed=1))
    masks = rt.all_gather(dropout(tf.ones((1, 64)), training=True)).numpy()
    case.expect(len(np.unique(masks, axis=0)) == rt.world_size)
    with case.raises(MismatchError, "copying the model"):
        rt.distribute(tf.zeros(rt.rank + 1))


def compiled(model, **options):
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")]
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=metrics, **options)
    return model


def dataset(batches):
    specs = tf.TensorSpec((None, 3)), tf.TensorSpec((None, 1))
    stream = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=specs)
    return stream.apply(tf.data.experimental.assert_cardinality(len(batches)))


def check_fit_with_unequal_batches(case):
    rt = case.rt
    batches = [samples(case, rows) for rows in (13, 7, 1)]
    all_x, all_y = (tf.concat(arrays, 0) for arrays in zip(*batches, strict=True))
    counts = [len(part) for x, _ in batches for part in np.array_split(x, rt.world_size)]
    parts = tf.data.Dataset.from_tensor_slices((np.cumsum(counts) - counts, np.cumsum(counts)))
    data = parts.shard(rt.world_size, rt.rank).map(lambda start, end: (all_x[start:end], all_y[start:end]))
    x, y = samples(case)
    reference = compiled(classifier(0), run_eagerly=True)
    expected = reference.fit(dataset(batches), validation_data=(x, y), epochs=2, shuffle=False, verbose=0)
    for model in (
        rt.distribute(compiled(classifier(rt.rank), jit_compile=True)),
        compiled(rt.distribute(Lazy(rt.rank)), steps_per_execution=2),
    ):
        found = model.fit(data, validation_data=rt.shard_batch((x, y)), epochs=2, shuffle=False, verbose=0)
        case.close(model.weights, reference.weights, **TOLERANCE)
        case.close(found.history, expected.history, **TOLERANCE)
        case.equal(found.history, rt.broadcast(found.history))
    case.close(model.train_on_batch(*rt.shard_batch((x, y))), reference.train_on_batch(x, y), **TOLERANCE)


def check_fit_with_a_custom_step(case):
    class Custom(Lazy):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = square_error(self, *data)
            self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
            return {"loss": loss, "double": 2 * loss}

    def history(model, batch):
        model.compile("sgd")
        return model.fit(*batch, epochs=2, shuffle=False, verbose=0).history

    rt, batch = case.rt, samples(case)
    found = history(rt.distribute(Custom(rt.rank)), rt.shard_batch(batch))
    case.close(found, history(Custom(0), batch), **TOLERANCE)


def check_fit_refuses_what_it_would_get_wrong(case):
    rt = case.rt
    model = rt.distribute(classifier(0))
    model.compile("sgd", "mse", run_eagerly=True)
    share = tf.data.Dataset.from_tensor_slices(samples(case)).shard(rt.world_size, rt.rank)
    with case.raises(ArgumentError, "Rank 0 has run out of batches"):
        model.fit(share.take(4 if rt.rank else 2).batch(2), shuffle=False, verbose=0)


def check_a_distributed_model_saves_and_clones(case):
    model = case.rt.distribute(classifier(case.rt.rank))
    x, _ = samples(case)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        case.close(keras.models.load_model(Path(folder, "model.keras"))(x), classifier(0)(x))
    case.expect(type(keras.models.clone_model(model)) is keras.Sequential)
