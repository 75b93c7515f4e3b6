"""The models of steps.py in TensorFlow, and their steps with distcore, a strategy, and neither."""

import numpy as np
import steps
import tensorflow as tf
from race import Trial

import distcore as dc

COLUMNS, ROWS = ("query", "key", "value", "up", "gate"), ("out", "down")
"""The layers whose outputs, and whose inputs, tensor parallelism splits."""


def _plan(layout, block):
    if layout != "tensor-parallel":
        return dc.Plan(fsdp="data") if layout == "fsdp" else None
    rules = {f"*.{name}": {"out" if name in COLUMNS else "in": "model"} for name in block}
    return dc.Plan(mesh={"model": -1}, rules=rules)


class Dense(tf.Module):
    def __init__(self, kernel, bias=None):
        self.kernel, self.bias = kernel, bias

    def __call__(self, x):
        x = tf.einsum("bli,io->blo", x, self.read(self.kernel))
        return x if self.bias is None else x + self.read(self.bias)

    def read(self, variable):
        return variable


def _dense(name, *arrays):
    return Dense(*map(tf.Variable, arrays))


class Regression(tf.Module):
    def losses(self, x, y):
        return tf.square(self(x) - y)


class Perceptron(Regression):
    def __init__(self, layers):
        self.layers = [Dense(*map(tf.Variable, arrays)) for arrays in layers]

    def __call__(self, x):
        for layer in self.layers:
            x = tf.tanh(x @ layer.kernel + layer.bias)
        return x


class Transformer(Regression):
    def __init__(self, blocks, dense=_dense):
        self.blocks = [{name: dense(name, *arrays) for name, arrays in block.items()} for block in blocks]

    def __call__(self, x):
        for block in self.blocks:
            normal = _normalised(x)
            x += block["out"](_attention(*_heads(block, normal, steps.HEADS)))
            x += block["down"](tf.nn.gelu(block["up"](_normalised(x))))
        return x


def _normalised(x):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-5)


def _heads(block, x, count):
    shape = (*x.shape[:2], count, x.shape[2] // count)
    return [tf.reshape(block[name](x), shape) for name in ("query", "key", "value")]


def _attention(query, key, value):
    rows, length, heads, size = query.shape
    future = np.triu(np.full((length, length), -1e9, np.float32), 1)
    weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", query, key) * size**-0.5 + future)
    return tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, value), (rows, length, heads * size))


class Llama(tf.Module):
    def __init__(self, embedding, blocks, dense=_dense, variable=tf.Variable):
        self.embed = dense("embed", embedding)
        self.blocks = [{name: dense(name, kernel) for name, kernel in block.items()} for block in blocks]
        self.scales = [variable(np.ones(steps.LLAMA.width, np.float32)) for _ in range(2 * len(blocks) + 1)]

    def losses(self, tokens, following):
        embedding, scales = tf.identity(self.embed.read(self.embed.kernel)), iter(self.scales)
        x = tf.gather(embedding, tokens)
        for block in self.blocks:
            query, key, value = _heads(block, _rms_norm(x, next(scales)), steps.LLAMA.heads)
            x += block["out"](_attention(_rotated(query), _rotated(key), value))
            normal = _rms_norm(x, next(scales))
            x += block["down"](tf.nn.silu(block["gate"](normal)) * block["up"](normal))
        scores = tf.nn.log_softmax(tf.einsum("bli,vi->blv", _rms_norm(x, next(scales)), embedding))
        return -tf.reduce_sum(scores * tf.one_hot(following, steps.LLAMA.vocabulary), -1)


def _rms_norm(x, scale):
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6) * scale


def _rotated(x):
    (a, b), (cos, sin) = tf.split(x, 2, -1), steps.rotations()
    return tf.concat([a * cos - b * sin, a * sin + b * cos], -1)


def sgd(model, mean=tf.reduce_mean, reduce=lambda gradients: gradients):
    """Return a function that takes one step and gives the loss."""
    variables = model.trainable_variables

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = mean(model.losses(x, y))
        for variable, gradient in zip(variables, reduce(tape.gradient(loss, variables)), strict=True):
            variable.assign_sub(steps.RATE * gradient)
        return loss

    return step


def trial(step, batch):
    def run():
        return step(*batch).numpy()

    return Trial(run, lambda: [run() for _ in range(steps.CHECKED_STEPS)])


def _with_distcore(rt, model, batch, plan=None):
    model = rt.distribute(model, plan)
    return trial(tf.function(sgd(model, rt.mean)), rt.shard_batch(batch))


def perceptron(rt):
    layers, batch = steps.perceptron(rt.world_size)
    return _with_distcore(rt, Perceptron(layers), batch)


def transformer(rt, layout):
    blocks, batch = steps.transformer()
    return _with_distcore(rt, Transformer(blocks), batch, _plan(layout, blocks[0]))


def llama(rt, layout, blocks):
    embedding, blocks, batch = steps.llama(blocks)
    return _with_distcore(rt, Llama(embedding, blocks), batch, _plan(layout, blocks[0]))


def perceptron_alone(place):
    layers, batch = steps.perceptron(1)
    model = Perceptron(layers)
    return trial(tf.function(sgd(model)), [tf.identity(array) for array in batch])


def perceptron_multi_worker(strategy, bytes_per_pack):
    layers, batch = steps.perceptron(strategy.num_replicas_in_sync)
    return _multi_worker(strategy, lambda: Perceptron(layers), batch, bytes_per_pack)


def llama_multi_worker(strategy, layout, blocks, bytes_per_pack):
    *weights, batch = steps.llama(blocks)
    return _multi_worker(strategy, lambda: Llama(*weights), batch, bytes_per_pack)


def _multi_worker(strategy, build, batch, bytes_per_pack):
    size, rank = strategy.num_replicas_in_sync, strategy.cluster_resolver.task_id
    options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=bytes_per_pack)
    with strategy.scope():
        model = build()

    def total(value):
        return tf.distribute.get_replica_context().all_reduce("sum", value, options)

    # Dividing the loss saves a pass over the gradients.
    replica = sgd(model, lambda errors: tf.reduce_mean(errors) / size, total)
    step = tf.function(lambda *rows: strategy.run(lambda: total(replica(*rows))))
    return trial(step, [tf.identity(np.split(array, size)[rank]) for array in batch])
