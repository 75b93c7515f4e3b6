"""The fault suite's steps on JAX."""

import jax
import jax.numpy as jnp
from flax import nnx


class Model(nnx.Module):
    def __init__(self, width):
        self.up, self.down = (
            nnx.Linear(width, width, kernel_init=nnx.initializers.constant(0.01), rngs=nnx.Rngs(0))
            for _ in range(2)
        )

    def __call__(self, x):
        return self.down(nnx.relu(self.up(x)))


def total(tensor):
    return float(jnp.sum(tensor))


def training_step(rt, plan, width):
    model = rt.distribute(Model(width), plan)

    @nnx.jit
    def step(model, batch):
        loss, gradients = rt.value_and_grad(lambda model: rt.mean(jnp.square(model(batch)).mean(-1)))(model)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.01 * g, nnx.state(model, nnx.Param), gradients))
        return loss

    return lambda batch: float(step(model, batch))
