"""What JAX would take on trust: a rank's own values, padded rows and padded parameters."""

import copy
import gc
import io
import math
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from jax.experimental.multihost_utils import process_allgather
from jax.flatten_util import ravel_pytree
from last_steps import STEPS, errors_at_close, expect_a_refused_save

import distcore as dc

FSDP = dc.Plan({"data": -1}, fsdp="data")


def normal(case, *shape):
    return case.rng.normal(size=shape).astype(np.float32)


def check_own_rows_and_other_local_values_are_refused(case):
    rt, x = case.rt, normal(case, 2 * len(case.rt.devices), 3)
    plain = {"w": normal(case, 3, 7), "b": normal(case, 7)}
    params, own = rt.distribute(plain), x + rt.rank

    def loss(params, x, mean=jnp.mean):
        return mean(jnp.tanh(x @ params["w"] + params["b"]))

    expected = jax.value_and_grad(loss)(plain, x)
    for step in (
        rt.value_and_grad(loss),
        jax.jit(rt.value_and_grad(loss)),
        jax.jit(jax.value_and_grad(loss)),
        jax.value_and_grad(loss),
        lambda params, x: jax.jit(jax.value_and_grad(loss)).lower(params, x).compile()(params, x),
    ):
        for given in (rt.shard_batch(x), x, x):
            case.close(step(params, given), expected, atol=1e-6)
        for given in (own, jnp.asarray(own)):
            with case.raises(dc.ArgumentError, "differs between rank 0 and rank 1.*shard_batch"):
                step(params, given)
    rows, key = rt.shard_batch(x), jax.random.key(rt.rank)
    for call in (
        lambda: jax.grad(loss)(params, own, rt.mean),
        lambda: jax.jit(lambda params, x: loss(params, x, rt.mean))(params, own),
        lambda: jax.jit(lambda params, x: jax.grad(loss)(params, x + own))(params, rows),
        lambda: jax.jit(jax.grad(lambda p, x, key: loss(p, x * jax.random.normal(key))))(params, rows, key),
        lambda: jax.jit(rt.shard_batch)(own),
        lambda: jax.grad(lambda b: (b * 0 + params["w"][0] * own.sum() + b).sum())(params["b"]),
        lambda: jax.jit(lambda params, x: jax.grad(loss)(params, x)["b"])(params, own),
    ):
        with case.raises(dc.ArgumentError, "differs between rank 0 and rank 1"):
            call()
    case.close(
        jax.grad(loss, 1)(params, own), jax.grad(loss, 1)(plain, own), atol=1e-6
    )  # By a rank's own input
    if rt.rank == 0:  # One rank may still compute alone on replicas.
        case.close(jax.jit(loss)(params, x), expected[0], atol=1e-6)
        halved = jax.jit(lambda tree, factor: jax.tree.map(lambda p: p * factor, tree))(params, 0.5)
        case.close(np.asarray(halved["b"]), plain["b"] / 2)


def check_every_kind_of_derivative_compares_local_values(case):
    rt, x, y = (
        case.rt,
        normal(case, 2 * len(case.rt.devices), 3),
        normal(case, 2 * len(case.rt.devices), 1040),
    )
    plain, slope = {"w": normal(case, 3, 1040)}, {"w": normal(case, 3, 1040)}

    def backward(params, x, y):
        prediction, pull = jax.vjp(lambda p: jnp.tanh(x @ p["w"]), params)
        return pull(prediction - y)[0]["w"].sum(1)

    def forward(params, x, y):
        return jax.jvp(lambda p: (jnp.tanh(x @ p["w"]) * y).mean(), [params], [slope])[1]

    def linearized(params, x, y):
        return jax.linearize(lambda p: jnp.tanh(x @ p["w"]).mean(), params)[1]({"w": y[:3]})

    for plan in (None, FSDP):
        params = rt.distribute(plain, plan)
        for function in (backward, forward, linearized):
            for run in (function, jax.jit(function)):
                case.close(run(params, x, y), function(plain, x, y), rtol=1e-3, atol=1e-3)
                for given in (x + rt.rank, y), (x, y + rt.rank):
                    with case.raises(dc.ArgumentError, "differs between rank 0 and rank 1"):
                        run(params, *given)


def check_values_that_come_to_differ_later_are_refused(case):
    rt, x, plain = case.rt, normal(case, 2 * len(case.rt.devices), 3), {"w": normal(case, 3, 9)}
    params, rows = rt.distribute(plain), rt.shard_batch(x)

    def loss(params, x, factor):
        return jnp.tanh(factor * x @ params["w"]).mean()

    by_scalar, eager = jax.jit(jax.grad(loss)), rt.value_and_grad(loss)
    by_key = jax.jit(lambda params, x, key: jax.grad(loss)(params, x, jax.random.key_data(key)[1] * 1.0))
    noisy = jax.jit(lambda params, key: {"w": params["w"] + jax.random.key_data(key)[1]})
    for step in (
        lambda n: by_scalar(params, rows, float(n)),
        lambda n: by_key(params, rows, jax.random.key(n)),
        lambda n: eager(params, rows, float(n))[1],
        lambda n: jax.jit(lambda params, x: jax.grad(loss)(params, x, float(n)))(params, rows),
        lambda n: jax.jit(lambda p, x: jax.grad(loss)(p, x, np.full(3, n, np.float32)))(params, rows),
        lambda n: jax.jit(lambda p, x: jax.grad(loss)(p, x, jnp.arange(9.0)[n : n + 1]))(params, rows),
    ):
        for _ in range(2):
            case.close(step(2), jax.grad(loss)(plain, x, 2.0), atol=1e-6)
        with case.raises(dc.ArgumentError, "differs between rank 0 and rank 1"):
            step(3 + rt.rank)
    case.close(noisy(params, jax.random.key(2)), {"w": plain["w"] + 2})
    with case.raises(dc.ArgumentError, "the argument key differs"):
        noisy(params, jax.random.key(rt.rank))


def check_own_rows_never_meet_a_split_parameter(case):
    rt, x = case.rt, normal(case, 2, 3)
    plain = {"small": normal(case, 3, 1040), "down": {"kernel": normal(case, 1040, 2)}}
    params = rt.distribute(plain, dc.Plan({"model": -1}, rules={"down": {"in": "model"}}))

    def two_layers(params, x):
        return jnp.tanh(x @ params["small"]) @ params["down"]["kernel"]

    def one_layer(params, x):
        return np.tile(x[:, :1], 1040) @ params["down"]["kernel"]

    for predict in (one_layer, two_layers, jax.jit(two_layers)):
        case.close(predict(params, x), predict(plain, x), atol=1e-3)
        with case.raises(dc.ArgumentError, "differs between rank 0 and rank 1"):
            predict(params, x + rt.rank)


class Normed(nnx.Module):
    def __init__(self):
        self.dense, self.norm = (
            nnx.Linear(3, 5, rngs=nnx.Rngs(0)),
            nnx.BatchNorm(5, momentum=0.5, rngs=nnx.Rngs(0)),
        )

    def __call__(self, x):
        return jnp.sin(self.norm(self.dense(x)))


def check_batch_norm_leaves_padding_out(case):
    rt, rows = case.rt, 2 * len(case.rt.devices)
    batches = [normal(case, count, 3) for count in (rows, rows - 1, rows)]

    def loss(model, x, mask):
        return rt.mean(model(x), mask)

    for step in (nnx.jit(rt.value_and_grad(loss)), rt.value_and_grad(loss)):
        alone, model = Normed(), rt.distribute(Normed())
        for x in batches:
            expected = nnx.value_and_grad(lambda model, x=x: model(2 * x).mean())(alone)
            padded, mask = rt.shard_batch(x, remainder="pad")
            case.close(jax.tree.leaves(step(model, 2 * padded, mask)), jax.tree.leaves(expected), atol=1e-5)
            case.close(model.norm.var[...], alone.norm.var[...], atol=1e-6)
    layer = linen.BatchNorm(use_running_average=False)
    variables = layer.init(jax.random.key(0), batches[0])

    def statistics(variables, x):
        return layer.apply(variables, x, mutable=["batch_stats"])[1]

    compiled, replicas = jax.jit(statistics), rt.distribute(variables)
    for x in batches:
        case.close(
            compiled(replicas, rt.shard_batch(x, remainder="pad")[0]), statistics(variables, x), atol=1e-6
        )
    with case.raises(dc.UnsupportedError, "Give the layer mask="):
        padded, _ = rt.shard_batch(batches[1], remainder="pad")
        jax.jit(lambda variables, x: statistics(variables, jnp.repeat(x, 2, 0)))(replicas, padded)


def check_the_padding_of_a_parameter_is_never_counted(case):
    rt, plain = case.rt, {"w": normal(case, 1031, 5) + 9}
    params = rt.distribute(plain, FSDP)
    case.expect(isinstance(params["w"], dc.Tiled))

    def over_leaves(function):
        return lambda tree: sum(map(function, jax.tree.leaves(tree)))

    def update(tx):
        return lambda tree: tx.update(tree, tx.init(tree), tree)[0]

    def unravelled(tree):
        flat, unravel = ravel_pytree(tree)
        return unravel(2 * flat)

    wrong = [lambda p: jnp.mean(p**2), jnp.var, jnp.min, lambda p: jnp.sum((p - 1) ** 2)]
    for function in map(over_leaves, wrong):
        for run in (function, jax.jit(function), jax.jit(jax.grad(function))):
            with case.raises(dc.ShardingError, r"shape \(1031, 5\) does not divide.*rt.untile"):
                run(params)
        case.close(jax.jit(lambda tree, f=function: f(rt.untile(tree)))(params), function(plain), rtol=1e-4)
    wrong = [
        lambda p: jnp.sum((p @ p.T - jnp.eye(p.shape[0])) ** 2),
        lambda p: jnp.sum(p == 0),
        lambda p: jnp.ones_like(2 * p).sum(),
        lambda p: (p.reshape(5, -1) ** 2).sum(1),
        lambda p: p[-1],
    ]
    wrong += [lambda p: jnp.abs(ravel_pytree([p, p])[0]).mean(), lambda p: jnp.sort(p, 0), jnp.cumsum]
    for function in map(over_leaves, wrong):
        for run in (function, jax.jit(function)):
            with case.raises(dc.ShardingError, "does not divide"):
                run(params)
    with case.raises(dc.ShardingError, "optimizer="):
        jax.jit(update(optax.clip_by_block_rms(0.1)))(params)
    right = [over_leaves(lambda p: jnp.sum(p**2)), over_leaves(lambda p: jnp.abs(p).max())]
    right += map(update, (optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1)), optax.lamb(0.1)))
    for function in right:
        for run in (function, jax.jit(function)):
            case.close(run(params), function(plain), rtol=1e-4)
    right = [
        over_leaves(lambda p: jnp.vdot(p, p) + jnp.linalg.norm(p.T @ p) + p[:, 0].sum() + (p != 0).sum())
    ]
    right += [lambda tree: jnp.linalg.norm(ravel_pytree(tree)[0]), unravelled]
    right += [update(optax.apply_if_finite(optax.chain(optax.clip(9.0), optax.rmsprop(0.1)), 1))]
    right += [update(optax.MultiSteps(optax.chain(optax.zero_nans(), optax.lars(0.1)), 1))]
    together = jax.jit(lambda tree: [function(tree) for function in right])
    case.close(together(params), together(plain), rtol=1e-4)
    norm, shift = jax.jit(optax.tree.norm), jax.jit(lambda tree: jax.tree.map(lambda p: p + 1, tree))
    case.close(norm(params), norm(plain), rtol=1e-4)
    with case.raises(dc.ShardingError, "a sum"):
        norm(shift(params))


def check_the_sizes_of_a_padded_leaf_are_the_true_ones(case):
    plain = {"w": normal(case, 1031, 5)}
    params = case.rt.distribute(plain, FSDP)
    library = types.ModuleType("library")
    exec(compile("count = lambda leaf: leaf.size", "/site-packages/library.py", "exec"), vars(library))

    def numbers(tree):
        (p,) = jax.tree.leaves(tree)
        rows, columns = p.shape
        sizes = [np.prod(p.shape), math.prod(p.shape), rows * columns, p.size, jnp.size(p), len(p)]
        sizes += [1.0 / rows, math.sqrt(rows), int(np.shape(p)[0]), optax.tree.size(tree), p.nbytes]
        sizes += [jax.typeof(p).size, *jax.tree.leaves(jax.tree.map(jnp.size, tree)), library.count(p)]
        sizes += [jnp.ones(rows).sum(), jnp.eye(rows).sum()]
        moment = jnp.zeros(p.shape) + p.reshape(p.shape) / rows
        return jnp.array([*sizes, jnp.abs(p).sum() / p.size, jnp.sum(moment**2)])

    def total(tree):
        return numbers(tree)[-2]

    for run in (numbers, jax.jit(numbers), jax.jit(jax.grad(total))):
        case.close(run(params), run(plain), rtol=1e-5, atol=0)
    (leaf,) = jax.tree.leaves(params)
    case.expect((2 * leaf).shape == np.asarray(jnp.zeros(leaf.shape)).shape == (1031, 5))
    abstract = jax.eval_shape(lambda tree: tree, params)
    case.expect([each.shape for each in jax.tree.leaves(abstract)] == [(1031, 5)])
    for function, given in (
        (lambda p: [2 * p.T], leaf),
        (lambda tree: [p.T for p in jax.tree.leaves(tree)], params),
        (jax.jit(lambda tree: [p.T for p in jax.tree.leaves(tree)]), abstract),
        (lambda scale: [scale * leaf.T], 2.0),
    ):
        case.expect(jax.eval_shape(function, given)[0].shape == (5, 1031))
    abstract = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, p.dtype, sharding=p.sharding), params)
    case.close(jax.jit(total).lower(abstract).compile()(params), total(plain), rtol=1e-5)

    def through(transform):
        return jax.grad(lambda tree: transform(lambda p: (p**2).sum() / p.size)(2 * jax.tree.leaves(tree)[0]))

    for function, given in (
        (jax.jit(lambda tree: (2 * jax.tree.leaves(tree)[0]).shape[0]), params),
        (jax.jit(lambda p: p.size), leaf),
        (lambda tree: jax.eval_shape(lambda tree: ravel_pytree(tree)[0], tree), params),
        (lambda tree: len(ravel_pytree(tree)[0]), params),
        *(
            (run(through(inner)), params)
            for inner in (jax.jit, jax.checkpoint)
            for run in (jax.jit, copy.copy)
        ),
    ):
        with case.raises(dc.ShardingError, "asks for the shape or size.*rt.untile"):
            function(given)


def check_arrays_made_in_the_shape_of_a_padded_leaf_are_one_devices(case):
    plain, key = {"w": normal(case, 5, 1031)}, jax.random.key(0)
    params = case.rt.distribute(plain, FSDP)
    case.expect(isinstance(params["w"], dc.Tiled))

    def results(tree):
        noise = jax.tree.map(lambda p: jax.nn.initializers.lecun_normal()(key, p.shape), tree)
        noisy = jax.tree.map(lambda p, n: 0.9 * p + n + jax.random.normal(key, p.shape), tree, noise)
        masked = jax.tree.map(
            lambda p: jnp.where(jnp.arange(p.shape[1]) % 2, p, 0).ravel().reshape(p.shape), tree
        )
        (p,) = jax.tree.leaves(tree)
        return noise, noisy, masked, optax.tree.norm(noisy), jnp.array_equal(0 * p, jnp.zeros(p.shape)) * 1.0

    for run in (results, jax.jit(results)):
        case.close(run(params), run(plain), rtol=1e-5, atol=1e-6)


def check_copies_on_the_host_have_no_padding(case):
    values = normal(case, 1031, 5)
    params = case.rt.distribute({"w": values}, FSDP)
    (leaf,) = jax.tree.leaves(params)
    case.equal(process_allgather(leaf, tiled=True), values)
    for copy_to_host in (np.asarray, jax.device_get, pickle.dumps, list):
        with case.raises(dc.ShardingError, "split between processes.*rt.gather"):
            copy_to_host(leaf)
    whole = jax.jit(lambda tree: tree, out_shardings=leaf.sharding.update(spec=jax.P()))(params)
    (leaf,), file = jax.tree.leaves(whole), io.BytesIO()
    np.savez(file, w=leaf)
    file.seek(0)
    copies = [np.load(file)["w"], np.asarray(leaf), jax.device_get(leaf), np.float32(leaf.tolist())]
    case.expect(len(list(leaf)) == len(values))
    copies += [pickle.loads(pickle.dumps(leaf)), pickle.loads(pickle.dumps(whole))["w"]]
    copies += jax.tree.leaves(jax.device_get(whole))
    case.equal(list(map(np.asarray, copies)), [values] * 7)
    case.equal(case.rt.gather(copy.deepcopy(params)), {"w": values})


def check_parameters_that_eager_noise_has_set_apart_are_refused(case):
    def loss(params, x):
        return jnp.mean((x @ params["w"]) ** 2)

    def plain_step(params, x):
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, jax.grad(loss)(params, x))

    def train(step, noise):
        params = rt.distribute({"w": np.ones((3, 7), np.float32)})
        params = step(params, rt.shard_batch(x))
        params = {"w": params["w"] + np.full((3, 7), noise, np.float32)}
        for _ in range(2):
            for _ in range(256):
                batch = rt.shard_batch(x)
            params = step(params, batch)

    rt, x = case.rt, normal(case, len(case.rt.devices), 3)
    for step in (jax.jit(plain_step), plain_step):
        train(step, 0.1)
        with case.raises(dc.DriftError, "parameters differ between rank 0 and rank 1"):
            train(step, 0.1 * rt.rank)


def check_a_change_in_the_last_steps_is_noticed_and_one_after_them_is_allowed(case):
    gradient = jax.jit(jax.grad(lambda params, x: jnp.mean((x @ params["w"]) ** 2)))

    def plain_step(params, x):
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, gradient(params, x))

    def train(rt, step, when, width=13):
        params = rt.distribute({"w": np.ones((3, width), np.float32)})
        for number in range(1, STEPS + 2):
            if number == when and rt.rank == 0:
                params = {"w": params["w"] * 0.5}
            if number <= STEPS:
                params = step(params, rt.shard_batch(x))
        return params

    def change_late(rt):
        train(rt, plain_step, STEPS)
        expect_a_refused_save(case, rt, {"step": STEPS}, r"parameter of shape \(3, 13\)")
        return train(rt, jax.jit(plain_step, donate_argnums=0), STEPS)

    def change_afterwards(rt):
        params = train(rt, jax.jit(plain_step), STEPS + 1)
        expect_a_refused_save(case, rt, params, "The tensor 'w'")
        return params

    def drop(rt):
        train(rt, jax.jit(plain_step), STEPS, width=1300)
        gc.collect()

    x = normal(case, len(case.rt.devices), 3)
    case.rt.distribute({"w": np.ones((3, 13), np.float32)})  # The outer runtime sees these steps too.
    case.expect(errors_at_close(case, change_late) > 0)
    case.expect(errors_at_close(case, change_afterwards) == 0)
    case.expect(errors_at_close(case, drop) > 0)


def check_a_scalar_that_differs_in_any_step_is_refused(case):
    rt, rows = case.rt, normal(case, len(case.rt.devices), 3)
    replica = rt.distribute({"w": np.ones(17, np.float32)})["w"]
    line = r"A number that meets a split array at guard.py:\d+ differs"
    for operation, pattern in (
        (lambda x, own: (1 + 1e-6 * own) * x, line),
        (lambda x, own: x + jnp.float32(own), line),
        (lambda x, own: x ** (2 + own), line),
        (lambda x, own: [x * weight for weight in (1 + own, 2 - own)], line),
        (lambda x, own: x * (replica + own).sum(), line),
        (lambda x, own: x - 1 if own else x, "eager operations on a split array and a number differs"),
    ):
        for step in range(21):
            operation(rt.shard_batch(rows), rt.rank * (step == 20))
        with case.raises(dc.DriftError, pattern):
            rt.shard_batch(rows)

    def end_on_own_number(rt):
        rt.shard_batch(rows) * float(rt.rank)
        expect_a_refused_save(case, rt, {"step": 1}, line)

    case.expect(errors_at_close(case, end_on_own_number) > 0)


def check_numbers_of_the_whole_batch_are_not_summed_over_ranks(case):
    rt, rows = case.rt, 3 * len(case.rt.devices)
    loss = count = hits = elements = 0
    for _ in range(3):
        x = rt.shard_batch(normal(case, rows))
        loss += float(x.mean()) * len(x)
        count += len(x)
        elements += rt.shard_batch(normal(case, 11 * len(rt.devices), 2)).shape[0]
        hits += int((x > -1).sum())
    for value in (loss, count, hits, elements, x.std().item(), jax.device_get(x.max()), np.asarray(x.min())):
        with case.raises(dc.ArgumentError, "whole batch already"):
            rt.all_reduce(value)
    case.equal(rt.all_reduce(count * (rt.rank == 0)), count)


def check_two_models_under_different_plans_get_the_right_rows(case):
    rt, x = case.rt, normal(case, 2 * len(case.rt.devices), 4)
    plain = [{"dense": {"kernel": normal(case, 4, 12 * (1 + i))}} for i in range(3)]
    plans = [dc.Plan({"model": -1}, rules={"dense": {"out": "model"}}), None, FSDP]

    def loss(params, other, x):
        return rt.mean(jnp.tanh(x @ params["dense"]["kernel"]).sum(1) * (x @ other["dense"]["kernel"]).sum(1))

    def alone(params, other):
        return (jnp.tanh(x @ params["dense"]["kernel"]).sum(1) * (x @ other["dense"]["kernel"]).sum(1)).mean()

    for first, second in ((0, 1), (1, 0), (2, 0)):
        models = {i: rt.distribute(plain[i], plans[i]) for i in (first, second)}
        for one, other in ((first, second), (second, first)):
            got = jax.jit(rt.value_and_grad(loss))(models[one], models[other], rt.shard_batch(x))
            case.close(got, jax.value_and_grad(alone)(plain[one], plain[other]), f"{one}, {other}", atol=1e-4)


def check_a_reduce_scatter_avoids_gloo(case):
    rt, count = case.rt, len(case.rt.devices)
    x = case.random((count, count, 3))
    rt.distribute({"w": x})
    rows = rt.shard_batch(x)
    mesh, (axis,) = rows.sharding.mesh, rows.sharding.spec
    pairs = [[i + count // 2, i] for i in range(count // 2)]
    grouped = np.zeros((count, count // 2, 3), np.float32)
    for pair in pairs:
        grouped[pair] = np.split(x[pair].sum(0), 2)
    for options, expected in (({}, x.sum(0)), ({"tiled": True, "axis_index_groups": pairs}, grouped)):

        def scatter(own, options=options):
            return jax.lax.psum_scatter(own[0], axis, **options)[None]

        run = jax.jit(jax.shard_map(scatter, mesh=mesh, in_specs=jax.P(axis), out_specs=jax.P(axis)))
        case.equal(run(rows), expected)
        case.expect("stablehlo.reduce_scatter" not in run.lower(rows).as_text())
