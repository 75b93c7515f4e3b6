"""How often ranks without shared memory wait for each other in a steady step, besides moving its data."""

import itertools

import control_traffic as traffic
import keras
import tensorflow as tf
from keras import layers

WIDTH = 192


def distributed(rt, plan, depth):
    """Without a plan, each batch norm adds collectives between processes."""
    keras.utils.set_random_seed(0)
    stack = [keras.Input((WIDTH,))]
    for index in range(depth):
        stack += [layers.Dense(WIDTH, "relu", name=f"up{index}"), layers.Dense(WIDTH, name=f"down{index}")]
        stack += [] if plan else [layers.BatchNormalization()]
    return rt.distribute(keras.Sequential(stack), plan, optimizer=keras.optimizers.SGD(0.01))


def stepper(rt, model, optimizer):
    def step(x, y, weights):
        with tf.GradientTape() as tape:
            loss = rt.mean(tf.reduce_mean((model(x, training=True) - y) ** 2, 1) * weights)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return step


def check_a_written_step_keeps_the_budget_of_control_exchanges(case):
    for (name, plan), depth in itertools.product(traffic.PLANS.items(), traffic.DEPTHS):
        step = stepper(case.rt, *distributed(case.rt, plan, depth))
        for run in [tf.function(step, autograph=False)] + ([] if plan else [step]):
            seen = traffic.last_step(case.rt, case.rng, run, WIDTH)
            traffic.expect_budget(case, seen, f"{name} at depth {depth}, eager: {run is step}")


def steps_of_fit(case, model, padded_feed=False):
    """Each rank shuffles the arrays in its own way."""
    x, y, weights = traffic.batch_of(case.rng, 12 * traffic.STEPS, WIDTH)
    data = {"x": x, "y": y, "sample_weight": weights, "batch_size": 12}
    if padded_feed:
        data = {"x": case.rt.shard_batches([(x[:12], y[:12])] * traffic.STEPS, "pad")}
    keras.utils.set_random_seed(case.rt.rank)
    with traffic.exchanges() as seen:
        ends = []
        noting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(len(seen)))
        model.fit(**data, verbose=0, callbacks=[noting])
    return [seen[start:end] for start, end in itertools.pairwise(ends)]


def check_fit_keeps_the_budget_of_control_exchanges(case):
    for (name, plan), depth in itertools.product(traffic.PLANS.items(), traffic.DEPTHS):
        model, optimizer = distributed(case.rt, plan, depth)
        model.compile(optimizer, "mse", metrics=["mae"])
        traffic.expect_budget(case, min(steps_of_fit(case, model)[-3:], key=len), f"{name} at depth {depth}")
        if depth == 1:
            traffic.expect_budget(case, min(steps_of_fit(case, model, True)[-3:], key=len), f"{name}, a feed")
