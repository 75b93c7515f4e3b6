"""Orbax's checkpoints into models under plans, and padded parameters into other libraries' files."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.flax
import safetensors.numpy
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState
from jax.experimental import multihost_utils

import distcore as dc
from distcore.checkpoint import load, read
from distcore.testing.checks.checkpoints import shared_folder

RULES = {"embed": {"in": "model"}, "up": {"out": "model"}}
PLANS = [None, dc.Plan(fsdp="data"), dc.Plan({"data": -1, "model": 2}, RULES, fsdp="data")]
ADAM = optax.inject_hyperparams(optax.adam)(0.1)


def orbax():
    """Imported late, as a program may do."""
    import orbax.checkpoint

    return orbax.checkpoint


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.embed, self.up = nnx.Embed(67, 32, rngs=rngs), nnx.Linear(32, 33, rngs=rngs)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(33, name="up")(linen.Embed(67, 32, name="embed")(x))


def linen_params(seed):
    return LinenNet().init(jax.random.key(seed), jnp.zeros(1, int))["params"]


def weights(case, model):
    return [case.rt.gather(x) for x in (model.embed.embedding, model.up.kernel, model.up.bias)]


def layouts(model):
    return [(x.shape, x.sharding) for x in jax.tree.leaves(nnx.state(model))]


def saved(path, tree):
    with orbax().StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return path


def on_host(tree):
    return jax.tree.map(np.asarray, tree)


def check_orbax_checkpoints_load_under_every_plan(case):
    rt, original, params = case.rt, Net(0), on_host(linen_params(0))
    with shared_folder(case) as path:
        saved(path / "nnx", on_host(nnx.state(original)))
        saved(path / "linen", {"params": params})
        for plan in PLANS:
            model = rt.distribute(Net(1), plan)
            case.equal(weights(case, load(rt, path / "nnx", model)), weights(case, original))
            expected = [params["embed"]["embedding"], params["up"]["kernel"], params["up"]["bias"]]
            case.equal(weights(case, load(rt, path / "linen", model)), expected)


def check_orbax_saves_and_restores_a_padded_model_without_padding(case):
    rt, original = case.rt, Net(0)
    with shared_folder(case) as path, orbax().StandardCheckpointer() as checkpointer:
        saved(path / "split", nnx.state(rt.distribute(Net(0), PLANS[2])))
        plain = checkpointer.restore(path / "split", on_host(nnx.state(Net(1))))
        case.equal(jax.tree.leaves(plain), jax.tree.leaves(nnx.state(original)))
        for plan in PLANS[1:]:
            model = rt.distribute(Net(1), plan)
            before = layouts(model)
            nnx.update(model, checkpointer.restore(path / "split", nnx.state(model)))
            case.equal(weights(case, model), weights(case, original))
            case.expect(layouts(model) == before)


def check_a_train_state_goes_through_an_orbax_manager(case):
    rt, ocp = case.rt, orbax()

    def start(seed, plan):
        return rt.distribute(TrainState.create(apply_fn=None, params=linen_params(seed), tx=ADAM), plan)

    def whole(state):
        return [*jax.tree.leaves(rt.gather((state.params, state.opt_state))), int(state.step)]

    state = start(0, PLANS[2])
    state = jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)
    state.opt_state.hyperparams["learning_rate"] /= 2
    with shared_folder(case) as path, ocp.CheckpointManager(path) as manager:
        manager.save(7, args=ocp.args.StandardSave(state))
        manager.wait_until_finished()
        rt.barrier()
        case.expect(read(path)["opt_state.inner_state.0.mu.embed.embedding"].shape == (67, 32))
        outline = jax.tree.map(ocp.utils.to_shape_dtype_struct, start(1, PLANS[1]))
        case.equal(whole(manager.restore(7, args=ocp.args.StandardRestore(outline))), whole(state))
        case.equal(whole(load(rt, path, start(1, PLANS[1]))), whole(state))


def check_flax_and_safetensors_get_no_padding(case):
    expected = linen_params(0)
    params = case.rt.distribute(expected, PLANS[2])
    gathered = multihost_utils.process_allgather(params, tiled=True)
    case.expect(jax.tree.structure(gathered) == jax.tree.structure(expected))
    case.equal(serialization.from_bytes(expected, serialization.to_bytes(gathered)), expected)
    with case.raises(TypeError, "Tiled"):
        serialization.to_bytes({"table": params["embed"]["embedding"]})
    flat = {jax.tree_util.keystr(at): x for at, x in jax.tree.leaves_with_path(gathered)}
    written = safetensors.numpy.load(safetensors.numpy.save(flat))
    case.equal([written[name] for name in flat], jax.tree.leaves(expected))
    leaves = {str(index): x for index, x in enumerate(jax.tree.leaves(params))}
    with case.raises(dc.ShardingError, r"shape \(.*\), whose padding"):
        safetensors.flax.save(leaves)
