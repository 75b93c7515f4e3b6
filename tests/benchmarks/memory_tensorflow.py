"""The TensorFlow loop of memory.py."""

import keras
import tensorflow as tf


def train(rt, plan, width, layers, batches):
    def make_model():
        keras.utils.set_random_seed(0)
        stack = [keras.layers.Dense(width, "tanh") for _ in range(layers)]
        return keras.Sequential([keras.Input((width,)), *stack])

    model = rt.create(make_model, plan)
    optimizer = keras.optimizers.Adam(1e-4)
    optimizer.build(model.trainable_variables)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = rt.mean(tf.square(model(x) - x))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    for batch in batches:
        loss = step(rt.shard_batch(batch))
    return float(loss)
