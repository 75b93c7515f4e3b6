"""Keras's weight files into models under plans, and padded variables into Keras's and TensorFlow's files."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import distcore as dc
from distcore.checkpoint import load
from distcore.testing.checks.checkpoints import shared_folder

RULES = {"embed": {"in": "model"}, "up": {"out": "model"}}
PLANS = [None, dc.Plan(fsdp="data"), dc.Plan({"model": -1}, RULES)]


def functional():
    ids = keras.Input((4,), dtype="int32")
    x = layers.Dense(33, name="up")(layers.Embedding(67, 32, name="embed")(ids))
    shared = keras.Sequential([layers.Dense(33), layers.Dropout(0.1), layers.BatchNormalization()])
    return keras.Model(ids, layers.MultiHeadAttention(2, 4)(shared(x), shared(x)))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.up, self.embed = layers.Dense(33), layers.Embedding(67, 32)
        self.blocks = [layers.Dense(33), layers.LayerNormalization(), layers.Dense(33, dtype="bfloat16")]
        self.heads = {"b": layers.Dense(33), "a": layers.Dense(33)}
        self.again, self.tracker = self.up, keras.metrics.Mean()
        self.scale = self.add_weight((33,))
        self(np.zeros((1, 4), "int32"))

    def call(self, ids):
        x = self.up(self.embed(ids))
        for layer in (*self.blocks, *self.heads.values()):
            x = layer(x)
        return x * self.scale


def scrambled(build, seed):
    model, random = build(), np.random.default_rng(seed)
    model.set_weights([random.normal(size=each.shape).astype(each.dtype) for each in model.get_weights()])
    return model


def weights(case, model):
    return [case.rt.gather(variable) for variable in model.weights]


def check_keras_files_load_under_every_plan(case):
    rt = case.rt
    for build in functional, Subclassed:
        original = scrambled(build, 0)
        original.compile("adam", "mse", metrics=["mae"])
        original.optimizer.build(original.trainable_variables)
        with shared_folder(case) as path:
            if rt.rank == 0:
                original.save_weights(path / "a.weights.h5")
                original.save_weights(path / "b.weights.json", max_shard_size=9000 / 2**30)
                original.save(path / "c.keras")
            rt.barrier()
            for plan, name in zip(PLANS, ("b.weights.json", "c.keras", "a.weights.h5"), strict=True):
                model = load(rt, path / name, rt.distribute(scrambled(build, 1), plan))
                case.equal(weights(case, model), original.get_weights(), f"{name} under {plan}")
            with case.raises(dc.CheckpointError, "missing.*extra"):
                load(rt, path / "c.keras", Subclassed() if build is functional else functional())


def check_a_normalization_layer_uses_the_statistics_that_were_loaded(case):
    def build():
        return keras.Sequential([keras.Input((32,)), layers.Normalization(), layers.Dense(33, name="up")])

    rt, rows, original = case.rt, case.random((12, 32)), build()
    original.layers[0].adapt(3 * rows + 1)
    original.layers[1].set_weights([case.random((32, 33)), case.random((33,))])
    with shared_folder(case) as path:
        original.save_weights(own := path / f"{rt.rank}.weights.h5")
        dc.checkpoint.save(rt, path / "ours", original)
        for plan, file in (None, path / "ours"), (PLANS[1], own):
            (model := rt.distribute(build(), plan)).predict(rows, verbose=0)
            case.close(load(rt, file, model).predict(rows, verbose=0), original(rows), rtol=1e-4, atol=1e-4)


def check_padding_stays_out_of_keras_and_tensorflow_files(case):
    rt = case.rt
    expected = scrambled(functional, 0).get_weights()
    model = rt.distribute(scrambled(functional, 0), PLANS[2])
    with shared_folder(case) as path:
        model.save_weights(own := path / f"{rt.rank}.weights.h5")
        (plain := functional()).load_weights(own)
        case.equal(plain.get_weights(), expected)
        (other := rt.distribute(functional(), PLANS[2])).load_weights(own)
        case.equal(weights(case, other), expected)

        prefix = tf.train.Checkpoint(model=model).write(path / f"tf{rt.rank}")
        tf.train.Checkpoint(model=(plain := functional())).read(prefix).assert_consumed()
        case.equal(plain.get_weights(), expected)
        tf.train.Checkpoint(model=(other := rt.distribute(functional(), PLANS[2]))).read(prefix)
        case.equal(weights(case, other), expected)
