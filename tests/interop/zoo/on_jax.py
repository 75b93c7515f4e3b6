import common
import jax
import jax.numpy as jnp
import optax
from flax import nnx

ADAM = optax.adamw(common.RATE, eps=common.EPSILON, weight_decay=0)
SGD = optax.sgd(common.RATE, common.MOMENTUM)


class Zoo(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        norm = {"epsilon": common.NORM_EPSILON, "rngs": rngs}
        valid = {"padding": "VALID", "rngs": rngs}
        self.embed = nnx.Embed(11, 8, rngs=rngs)
        self.square = nnx.Linear(8, 8, rngs=rngs)
        self.dense = nnx.Linear(8, 131, rngs=rngs)
        self.line = nnx.Conv(8, 8, 2, **valid)
        self.conv = nnx.Conv(4, 4, (2, 3), **valid)
        self.up = nnx.ConvTranspose(4, 4, (2, 3), (2, 2), **valid)
        self.depthwise = nnx.Conv(4, 8, (2, 2), feature_group_count=4, **valid)
        self.layer = nnx.LayerNorm(8, **norm)
        self.batch = nnx.BatchNorm(4, use_running_average=True, **norm)
        self.group = nnx.GroupNorm(4, 2, **norm)
        self.rms = nnx.RMSNorm(8, **norm)
        self.attn = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.stack = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 8, rngs=rngs))


def build(seed, kind=Zoo):
    graph, state = nnx.split(nnx.eval_shape(kind))
    leaves, structure = jax.tree.flatten(state)
    values = [jax.device_put(common.starting_values(x.shape, i, seed)) for i, x in enumerate(leaves)]
    return nnx.merge(graph, structure.unflatten(values))


def optimizers(model):
    return {name: nnx.Optimizer(model, tx, wrt=nnx.Param) for name, tx in (("adam", ADAM), ("sgd", SGD))}


@nnx.jit
def step(model, optimizer):
    optimizer.update(model, jax.tree.map(lambda x: jnp.square(x) + 0.1, nnx.state(model, nnx.Param)))


def weights(model):
    return [variable.get_raw_value() for _, variable in nnx.to_flat_state(nnx.state(model))]


def moments(model, adam):
    flat = (nnx.to_flat_state(each) for each in (nnx.state(model, nnx.Param), adam.opt_state[0].mu))
    return [(x.get_raw_value(), y.get_raw_value()) for (_, x), (_, y) in zip(*flat, strict=True)]


@nnx.jit
def outputs(model):
    found = {name: getattr(model, name)(jnp.asarray(common.IMAGE)) for name in common.IMAGE_LAYERS}
    found |= {name: getattr(model, name)(jnp.asarray(common.TEXT)) for name in common.TEXT_LAYERS}
    return found | {"embed": model.embed(common.TOKENS)}


class Flattening(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Conv(4, 3, (2, 2), padding="VALID", rngs=rngs)
        self.down, self.up = nnx.Linear(60, 7, rngs=rngs), nnx.Linear(7, 12, rngs=rngs)
        self.last = nnx.Conv(2, 1, (2, 2), padding="VALID", rngs=rngs)


def flattening(seed):
    return {"model": (model := build(seed, Flattening)), "adam": nnx.Optimizer(model, ADAM, wrt=nnx.Param)}


@nnx.jit
def flattened_output(model):
    flat = model.first(jnp.asarray(common.IMAGE)).reshape(-1, 60)
    return model.last(model.up(model.down(flat)).reshape(-1, 2, 3, 2))


def scheduled_sgd(model):
    return nnx.Optimizer(model, optax.sgd(optax.linear_schedule(1, 0, 9), common.MOMENTUM), wrt=nnx.Param)
