"""Pytrees, Flax and Optax in checkpoints, on four processes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState

import distcore as dc
from distcore.checkpoint import load, read, save, store
from distcore.testing.checks.checkpoints import shared_folder

HYBRID = dc.Plan({"data": 2, "model": 2}, {"up": {"out": "model"}}, fsdp="data")
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 4)))


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.up = nnx.Linear(32, 33, rngs=rngs)
        self.norm = nnx.BatchNorm(33, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.again = self.up
        self.offset = jnp.full(33, float(seed))

    def __call__(self, x):
        return self.drop(self.norm(self.up(x))) + self.offset


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.BatchNorm(True, name="norm")(linen.Dense(33, name="up")(x))


def values(case, tree):
    leaves = jax.tree.leaves(
        nnx.state(tree, nnx.Not(nnx.RngKey)), is_leaf=lambda x: isinstance(x, nnx.Variable)
    )
    return [case.rt.gather(leaf) for leaf in leaves]


def check_a_resumed_nnx_run_has_the_same_bits(case):
    rt, traces = case.rt, []

    def start(seed):
        model = Net(seed)
        return rt.distribute(model, HYBRID, optimizer=nnx.Optimizer(model, ADAM, wrt=nnx.Param))

    @nnx.jit
    def step(model, optimizer, x):
        traces.append(None)
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x) - 1).mean())(model))

    first, batch = start(0), rt.shard_batch(case.random((8, 32)))
    step(*first, batch)
    with shared_folder(case) as path:
        save(rt, path, first)
        step(*first, batch)
        step(*(second := start(1)), batch)
        before = len(traces)
        load(rt, path, second)
        case.expect(read(path)["1.opt_state.1.0.mu.again.kernel"].shape == (32, 33))
    step(*second, batch)
    case.equal(values(case, second), values(case, first))
    case.expect(second[0].again is second[0].up and len(traces) == before)


def check_linen_and_bare_optax_load_what_nnx_saved(case):
    rt = case.rt
    model = Net(0)
    del model.again, model.offset, model.drop
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.cos, nnx.state(model, nnx.Param)))
    variables = LinenNet().init(jax.random.key(1), np.ones((1, 32), np.float32))
    variables, tx = rt.distribute(variables, HYBRID, optimizer=ADAM)
    with shared_folder(case) as path:
        save(rt, path, {"model": model, "optimizer": optimizer})
        loaded = load(rt, path, {"model": variables, "optimizer": tx.init(variables["params"])})
    adam, schedule = loaded["optimizer"][1][0], loaded["optimizer"][1][2]
    case.equal(loaded["model"]["params"]["up"]["kernel"], model.up.kernel[...])
    case.equal(adam.nu["up"]["kernel"], optimizer.opt_state[1][0].nu["up"]["kernel"][...])
    case.expect(rt.spec_of(adam.nu["up"]["kernel"]).dims == ("data", "model"))
    case.equal([adam.count, schedule.count], [np.int32(1)] * 2)


def check_a_train_state_resumes_with_any_transformation(case):
    rt = case.rt
    labels = {"a": "adam", "b": {"a": "sgd"}, "c": "frozen"}
    parts = {"adam": optax.adam(0.1), "sgd": optax.sgd(0.1, 0.9), "frozen": optax.set_to_zero()}
    for tx in (
        optax.MultiSteps(optax.multi_transform(parts, labels), 2).gradient_transformation(),
        optax.inject_hyperparams(optax.rmsprop)(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
    ):

        def start(n, tx=tx):
            params = {"a": jnp.full((3, 2), n), "b": {"a": jnp.full((3, 2), n + 1)}, "c": jnp.full(2, n)}
            return TrainState.create(apply_fn=None, params=params, tx=tx)

        step = jax.jit(lambda state: state.apply_gradients(grads=jax.tree.map(jnp.sin, state.params)))
        first = step(step(step(start(1.0))))
        with shared_folder(case) as path:
            save(rt, path, first)
            second = load(rt, path, start(5.0))
        case.expect(jax.tree.structure(second) == jax.tree.structure(first) and second.step == 3)
        case.equal(*(jax.tree.leaves((state.params, state.opt_state)) for state in (second, first)))


def check_keys_and_outlines(case):
    def layers(seed):
        return nnx.Sequential(nnx.Linear(32, 33, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))

    rt = case.rt
    array, spec = case.random((8, 3)), dc.ShardingSpec(rt.mesh(data=-1), ("data", None))
    outline = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=rt.to_native(spec))
    with shared_folder(case) as path:
        save(rt, path, {"key": jax.random.key(rt.rank), "split": array, "whole": array + 1})
        like = {"key": jax.random.key(9), "split": outline, "whole": jax.eval_shape(lambda: array)}
        with case.raises(dc.ArgumentError, "ShapeDtypeStruct"):
            save(rt, path, like)
        loaded = load(rt, path, like)
        save(rt, path, model := layers(3))
        restored = load(rt, path, nnx.eval_shape(lambda: layers(0)))
    case.equal(values(case, restored), values(case, model))
    case.expect(restored.layers[1].rngs.key[...] == model.layers[1].rngs.key[...])
    case.expect(loaded["key"] == jax.random.key(rt.rank))
    case.placed(loaded["split"], array, spec)
    case.equal(loaded["whole"], array + 1)


def check_adamax_is_not_taken_for_adam(case):
    rt = case.rt

    def start(tx):
        model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}

    def second_moments(path):
        with store.open_checkpoint(path) as reader:
            return [x for x in reader.tensors.values() if (x.meaning or {}).get("moment") == "second"]

    with shared_folder(case) as path:
        for make in optax.adamax, optax.yogi, optax.inject_hyperparams(optax.adamax):
            tx, params = make(learning_rate=0.1), {"w": jnp.ones(2)}
            save(rt, path / "bare", {"model": params, "optimizer": tx.init(params)})
            save(rt, path / "other", start(tx))
            load(rt, path / "other", start(tx))
            save(rt, path / "adam", start(optax.adam(0.1)))
            case.expect([len(second_moments(path / name)) for name in ("bare", "other", "adam")] == [0, 0, 2])
        with case.raises(dc.CheckpointError, "state of Adamax, and was saved by Adam"):
            load(rt, path / "adam", start(optax.adamax(0.1)))


def check_a_failed_load_leaves_an_outline_abstract(case):
    class Refusing:
        state_dict = dict

        def load_state_dict(self, state):
            raise dc.CheckpointError("It refuses.")

    def layers():
        return nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    model = nnx.eval_shape(layers)
    with shared_folder(case) as path:
        save(case.rt, path, [layers(), Refusing()])
        with case.raises(dc.CheckpointError, "It refuses"):
            load(case.rt, path, [model, Refusing()])
    case.expect(all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(nnx.state(model))))
