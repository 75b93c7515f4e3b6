import jax
import jax.numpy as jnp
import optax
from flax import nnx
from released_runs import PLAN, Shuffled

ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.02, 0.01, 8)))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(6, 10, rngs=rngs)
        self.norm = nnx.LayerNorm(10, rngs=rngs)
        self.down = nnx.Linear(10, 3, rngs=rngs)

    def __call__(self, x):
        return self.down(self.norm(self.up(x)))


def start(rt, seed):
    model = Net(nnx.Rngs(seed))
    model, optimizer = rt.distribute(model, PLAN, optimizer=nnx.Optimizer(model, ADAM, wrt=nnx.Param))
    return {
        "model": model,
        "optimizer": optimizer,
        "input": rt.shard_batches(Shuffled()),
        "key": jax.random.key(seed + rt.rank),
        "rngs": nnx.Rngs(seed),
    }


@nnx.jit
def _step(model, optimizer, batch):
    optimizer.update(model, nnx.grad(lambda model: jnp.square(model(batch) - 1).mean())(model))


def step(rt, state, batch):
    _step(state["model"], state["optimizer"], batch)


def tensors(state):
    flat = nnx.to_flat_state(nnx.state((state["model"], state["optimizer"])))
    return {".".join(map(str, path)): variable for path, variable in flat}


def draws(state):
    return [float(jax.random.uniform(key)) for key in (state["key"], state["rngs"]())]
