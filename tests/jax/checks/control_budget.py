"""How often ranks without shared memory wait for each other in a steady step, besides moving its data."""

import functools

import control_traffic as traffic
import jax
import optax
from flax import nnx

WIDTH = 192


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.relu(self.up(x)))


def check_a_compiled_step_keeps_the_budget_of_control_exchanges(case):
    rt = case.rt
    gradient = rt.value_and_grad(
        lambda model, x, y, weights: rt.mean(((model(x) - y) ** 2).mean(1) * weights)
    )

    @nnx.jit
    def train(model, optimizer, *batch):
        loss, gradients = gradient(model, *batch)
        optimizer.update(model, gradients)
        return loss

    for name, plan in traffic.PLANS.items():
        for depth in traffic.DEPTHS:
            model = nnx.Sequential(*(Block(nnx.Rngs(index)) for index in range(depth)))
            state = rt.distribute(model, plan, optimizer=nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param))
            seen = traffic.last_step(rt, case.rng, lambda *batch, state=state: train(*state, *batch), WIDTH)
            traffic.expect_budget(case, seen, f"{name} at depth {depth}")


def check_an_eager_step_keeps_the_budget_of_control_exchanges(case):
    rt = case.rt

    def loss(params, x, y, weights):
        hidden = jax.nn.relu(x @ params["up"]["kernel"])
        return rt.mean(((hidden @ params["down"]["kernel"] - y) ** 2).mean(1) * weights)

    def train(params, gradient, *batch):
        value, gradients = gradient(params, *batch)
        params.update(jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients))
        return value

    for name, way in (("data", rt.value_and_grad), ("fsdp", jax.value_and_grad)):
        params = {layer: {"kernel": case.random((WIDTH, WIDTH)) / 1000} for layer in ("up", "down")}
        step = functools.partial(train, rt.distribute(params, traffic.PLANS[name]), way(loss))
        traffic.expect_budget(case, traffic.last_step(rt, case.rng, step, WIDTH), name)
