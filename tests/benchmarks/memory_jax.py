"""The training loop that memory.py measures on JAX."""

import jax.numpy as jnp
import optax
from flax import nnx


class Perceptron(nnx.Module):
    def __init__(self, width, layers, rngs):
        self.layers = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(layers)])

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x


def train(rt, plan, width, layers, batches):
    model = rt.create(lambda: Perceptron(width, layers, nnx.Rngs(0)), plan)
    optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)

    def loss_fn(model, x):
        return rt.mean((model(x) - x) ** 2)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        loss, gradients = rt.value_and_grad(loss_fn)(model, x)
        optimizer.update(model, gradients)
        return loss

    for batch in batches:
        loss = float(step(model, optimizer, rt.shard_batch(batch)))
    return loss
