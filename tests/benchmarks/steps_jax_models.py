"""The models of steps.py in JAX, and the trials that every contender makes of them."""

import jax
import jax.numpy as jnp
import numpy as np
import steps
from race import Trial

BY_OUTPUT, BY_INPUT = ("query", "key", "value", "up", "gate"), ("out", "down")
"""How tensor parallelism splits the layers of the transformer and the Llama."""


def build(layout, processes, blocks=None):
    """Return a function that gives the losses, its parameters and the global batch. `blocks` is a Llama's."""
    if blocks:
        return _build_llama(blocks)

    def layer(pair):
        return dict(zip(("kernel", "bias"), pair, strict=True))

    if layout == "data-parallel":
        layers, batch = steps.perceptron(processes)
        return _squared_errors(_perceptron), list(map(layer, layers)), batch
    blocks, batch = steps.transformer()
    params = [{name: layer(pair) for name, pair in block.items()} for block in blocks]
    return _squared_errors(_transformer), params, batch


def _squared_errors(model):
    return lambda params, x, y: (model(params, x) - y) ** 2


def _dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def _perceptron(layers, x):
    for layer in layers:
        x = jnp.tanh(_dense(layer, x))
    return x


def _attention(query, key, value):
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(np.tri(query.shape[1], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(*query.shape[:2], -1)


def _transformer(blocks, x):
    for block in blocks:
        normal = jax.nn.standardize(x, epsilon=1e-5)
        query, key, value = (
            _dense(block[name], normal).reshape(*x.shape[:2], steps.HEADS, -1) for name in BY_OUTPUT[:3]
        )
        x += _dense(block["out"], _attention(query, key, value))
        hidden = _dense(block["up"], jax.nn.standardize(x, epsilon=1e-5))
        x += _dense(block["down"], jax.nn.gelu(hidden, approximate=False))
    return x


def _build_llama(count):
    embedding, blocks, batch = steps.llama(count)

    def scales(*names):
        return {name: {"scale": np.ones(steps.LLAMA.width, np.float32)} for name in names}

    blocks = [
        {name: {"kernel": kernel} for name, kernel in block.items()} | scales("first_norm", "second_norm")
        for block in blocks
    ]
    return _llama, {"embed": {"embedding": embedding}, "blocks": blocks} | scales("norm"), batch


def _rms_norm(norm, x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * norm["scale"]


def _rotated(x):
    (a, b), (cos, sin) = jnp.split(x, 2, -1), steps.rotations()
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def _llama(params, tokens, following):
    embedding = params["embed"]["embedding"]
    x = embedding[tokens]
    for block in params["blocks"]:
        normal = _rms_norm(block["first_norm"], x)
        query, key, value = (
            (normal @ block[name]["kernel"]).reshape(*x.shape[:2], steps.LLAMA.heads, -1)
            for name in BY_OUTPUT[:3]
        )
        x += _attention(_rotated(query), _rotated(key), value) @ block["out"]["kernel"]
        normal = _rms_norm(block["second_norm"], x)
        hidden = jax.nn.silu(normal @ block["gate"]["kernel"]) * (normal @ block["up"]["kernel"])
        x += hidden @ block["down"]["kernel"]
    scores = jax.nn.log_softmax(_rms_norm(params["norm"], x) @ embedding.T)
    return -jnp.take_along_axis(scores, following[..., None], -1)


def training(value_and_grad, params, batch, shardings=None):
    """Return the trial of a compiled step of SGD, to which the parameters are donated."""

    def step(params, batch):
        loss, gradients = value_and_grad(params, *batch)
        return jax.tree.map(lambda value, gradient: value - steps.RATE * gradient, params, gradients), loss

    compiled = jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))

    def run():
        nonlocal params
        params, loss = jax.block_until_ready(compiled(params, batch))
        return loss

    return Trial(run, lambda: [float(run()) for _ in range(steps.CHECKED_STEPS)])


def own_part(count, rank):
    return np.random.default_rng(rank).standard_normal(count, np.float32) / np.float32(2**100)


def reducing(all_reduce, tensor, donate):
    """Return the trial of a compiled all-reduce, which gives each device the sum in place of its part."""
    compiled = jax.jit(all_reduce, donate_argnums=[0] * donate)

    def run():
        nonlocal tensor
        result = compiled(tensor).block_until_ready()
        tensor = result if donate else tensor
        return result

    def check():
        total = np.asarray(run().addressable_data(0))
        expected = sum(own_part(total.size, rank) for rank in range(jax.process_count()))
        np.testing.assert_allclose(total, expected, rtol=1e-6, atol=1e-36)

    return Trial(run, check)
