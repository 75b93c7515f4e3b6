"""The fault suite's steps on TensorFlow."""

import keras
import tensorflow as tf


class Model(keras.Model):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = keras.layers.Dense(width, "relu"), keras.layers.Dense(width)

    def call(self, x):
        return self.down(self.up(x))


def total(tensor):
    return float(tf.reduce_sum(tensor))


def training_step(rt, plan, width):
    model, optimizer = Model(width), keras.optimizers.SGD(0.01)
    model(tf.zeros((1, width)))
    optimizer.build(model.trainable_variables)
    model, optimizer = rt.distribute(model, plan, optimizer=optimizer)

    @tf.function
    def step(batch):
        with tf.GradientTape() as tape:
            loss = rt.mean(tf.reduce_mean(tf.square(model(batch)), -1))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return lambda batch: float(step(batch))
