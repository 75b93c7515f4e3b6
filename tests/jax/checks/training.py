"""Training on several devices, against the same code on one. Every rank of a job runs these."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from distcore.checkpoint import load, save
from distcore.errors import ArgumentError, UnsupportedError
from distcore.testing.checks.checkpoints import shared_folder

ROWS = 12


def problem(case, rows=ROWS):
    def normal(*shape):
        return case.rng.normal(size=shape).astype(np.float32)

    return {"w": normal(3, 2), "b": normal(2)}, normal(rows, 3), normal(rows, 2)


def errors(params, x, y):
    return (jax.nn.relu(x @ params["w"]) + params["b"] - y) ** 2


def close(case, actual, expected, note=""):
    case.close(actual, expected, note, rtol=1e-4, atol=1e-5)


def runs_per_shard(function, *args):
    return "shard_map" in str(jax.make_jaxpr(function)(*args))


def compare(case, loss, *, per_shard):
    """Expect one device's loss and gradients under jit, by the given route."""
    rt = case.rt
    params, x, y = problem(case)
    args = rt.distribute(params), *rt.shard_batch((x, y))
    traced = jax.jit(rt.value_and_grad(loss)).trace(*args)
    case.expect(("shard_map" in str(traced.jaxpr)) == per_shard, f"{loss.__name__} took the other route")
    close(
        case, traced.lower().compile()(*args), jax.jit(jax.value_and_grad(loss))(params, x, y), loss.__name__
    )


def check_sums_and_means_run_per_shard(case):
    def mixed(params, x, y):
        mask = y[:, 0] > 0
        each = errors(params, x, y).sum(1)
        ratio = jnp.sum(each * mask) / jnp.sum(mask)
        return ratio + jnp.sqrt(jnp.mean(each)) + jnp.sum(each) / len(x) + jnp.sum(params["w"] ** 2)

    def scanned(params, x, y):
        layer = jax.checkpoint(lambda h, scale: (jnp.tanh(h * scale), None))
        return jnp.sum(errors(params, jax.lax.scan(layer, x, params["b"])[0], y))

    compare(case, mixed, per_shard=True)
    compare(case, scanned, per_shard=True)


def check_losses_across_rows_are_left_to_the_compiler(case):
    def contrastive(params, x, y):
        return jax.nn.logsumexp((x @ params["w"]) @ y.T, axis=1).mean()

    def centred(params, x, y):
        return errors(params, x - (x * params["b"][0]).mean(0), y).mean()

    compare(case, contrastive, per_shard=False)
    compare(case, centred, per_shard=False)


def check_repeated_rows_of_a_table_and_weights_that_few_rows_use(case):
    """JAX's gradients are dense, and zero for what is unused, so Optax treats them as on one device."""
    rt = case.rt
    params = {name: case.random((5, 2)) for name in ("table", "first_row_only", "unused")}
    tokens = np.array([4, 1, 1, 1, 0, 1] * 2, np.int32)
    first = (np.arange(ROWS) == 0).astype(np.float32)

    def loss(params, tokens, first):
        return jnp.mean(params["table"][tokens] ** 2 + first[:, None] * params["first_row_only"][tokens])

    expected = {name: np.zeros((5, 2), np.float32) for name in params}
    np.add.at(expected["table"], tokens, params["table"][tokens] / ROWS)
    expected["first_row_only"][4] = 1 / (2 * ROWS)
    gradients = jax.jit(rt.value_and_grad(loss))(rt.distribute(params), *rt.shard_batch((tokens, first)))[1]
    close(case, gradients, expected)


def check_padded_batch_with_aux_and_other_arguments(case):
    rt = case.rt
    params, x, y = problem(case, 11)

    def loss(params, x, y, mask, scale, *, power):
        each = errors(params, x, y) ** power * scale
        return rt.mean(each, mask), {"worst": each.max(1), "count": mask.sum(), "columns": each.T}

    scale = np.array([1, 2], np.float32)
    expected = jax.value_and_grad(lambda params: (errors(params, x, y) * scale).mean())(params)
    (xs, ys), mask = rt.shard_batch((x, y), remainder="pad")
    step = functools.partial(rt.value_and_grad(loss, has_aux=True), power=1)
    args = rt.distribute(params), xs, ys, mask, scale
    case.expect(runs_per_shard(step, *args))
    for run in step, step, jax.jit(step):
        (value, aux), gradients = run(*args)
        close(case, (value, gradients), expected)
    whole = jax.jit(lambda aux: aux, out_shardings=value.sharding)(aux)
    each = errors(params, x, y) * scale
    close(case, (whole["worst"][:11], whole["columns"][:, :11], whole["count"]), (each.max(1), each.T, 11))


def check_the_kernel_carries_gradients_when_it_can(case):
    rt = case.rt
    params, *batch = problem(case)
    step = rt.value_and_grad(lambda *args: rt.mean(errors(*args)))
    for algorithm in "auto", "native":
        args = rt.distribute(params, algorithm=algorithm), *rt.shard_batch(batch)
        wanted = algorithm == "auto" and rt.uses_shared_memory and len(rt.local_devices) == 1
        text = jax.jit(lambda *args: step(*args)).lower(*args).compile().as_text()
        by_xla = bool(re.search(r"= .*f32.* all-reduce\(", text))
        case.expect(("xla_buffer_python_cpu_callback" in text, by_xla) == (wanted, not wanted), algorithm)


def check_independent_reductions_keep_their_order(case):
    rt = case.rt
    params, x, y = problem(case)

    def steps(differentiate, params, x, y):
        # Equal shapes, so that swapped reductions give wrong numbers and not an error.
        return [
            differentiate(lambda p, x, y, k=k: errors(p, x * k, y).sum())(params, x, y) for k in (1, 2, 3)
        ]

    expected = jax.jit(functools.partial(steps, jax.value_and_grad))(params, x, y)
    args = rt.distribute(params), *rt.shard_batch((x, y))
    step = jax.jit(functools.partial(steps, rt.value_and_grad))
    for result in [step(*args) for _ in range(30)]:
        close(case, result, expected)


def check_compression_is_applied_or_reported(case):
    rt = case.rt
    params, x, y = problem(case)
    args = rt.distribute(params, compression="bf16"), *rt.shard_batch((x, y))
    loss, gradients = rt.value_and_grad(lambda *args: errors(*args).mean())(*args)
    exact, expected = jax.value_and_grad(lambda *args: errors(*args).mean())(params, x, y)
    close(case, loss, exact)
    case.close(gradients, expected, rtol=0.03, atol=0.03)
    total = rt.gather(gradients["w"]) * len(rt.devices)  # The sum travels, and is divided in float32.
    case.close(total.astype(jnp.bfloat16).astype(np.float32), total, rtol=2e-7, atol=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(rt.value_and_grad(lambda *args: errors(*args).max()), *args)
    case.expect(any("reduce_max" in str(warning.message) for warning in caught))
    rt.distribute(params)  # Later checks have models of this structure, which must not be compressed.


def check_plain_grad_and_optax(case):
    rt = case.rt
    params, x, y = problem(case)
    adam = optax.adam(0.1)

    def train(mean, params, state, batch):
        @jax.jit
        def step(params, state, batch):
            updates, state = adam.update(jax.grad(lambda p: mean(errors(p, *batch)))(params), state)
            return optax.apply_updates(params, updates), state

        return step(*step(params, state, batch), batch)

    expected = train(jnp.mean, params, adam.init(params), (x, y))
    mine = jax.tree.map(lambda value: jnp.asarray(value + rt.rank), params)
    model, same = rt.distribute(mine, optimizer=adam)
    close(case, train(rt.mean, model, same.init(model), rt.shard_batch((x, y))), expected)
    state = jax.tree.map(lambda value: value + rt.rank, adam.init(mine))
    close(case, train(rt.mean, *rt.distribute(mine, optimizer=state), rt.shard_batch((x, y))), expected)


class Network(nnx.Module):
    def __init__(self, seed, noisy):
        rngs = nnx.Rngs(seed)
        self.first = nnx.Linear(3, 3, use_bias=False, rngs=rngs)
        self.tied = self.first
        self.norm = nnx.BatchNorm(3, use_running_average=not noisy, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, deterministic=not noisy, rngs=rngs)
        self.calls = nnx.Variable(jnp.zeros((), jnp.int32))

    def __call__(self, x):
        self.calls[...] += 1
        return self.tied(self.dropout(self.norm(self.first(x))))


def check_nnx_state_follows_one_device(case):
    rt = case.rt
    _, x, _ = problem(case)

    def build(seed, noisy):
        model = Network(seed, noisy)
        return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    def train(differentiate, model, optimizer, x):
        @nnx.jit
        def step(model, optimizer, x):
            optimizer.update(model, differentiate(lambda model, x: jnp.mean(model(x) ** 2))(model, x)[1])

        step(model, optimizer, x)
        step(model, optimizer, x)
        return nnx.state((model, optimizer), nnx.Not(nnx.RngKey))

    for noisy in False, True:
        model, optimizer = build(rt.rank, noisy)
        rt.distribute(model, optimizer=optimizer)
        trained = train(rt.value_and_grad, model, optimizer, rt.shard_batch(x))
        close(case, trained, train(nnx.value_and_grad, *build(0, noisy), x), f"noisy={noisy}")
    model.eval()
    rt.value_and_grad(lambda model, x: model(x).sum())(model, rt.shard_batch(x))
    case.equal(model.calls[...], np.int32(3))


def check_every_kind_of_leaf_takes_the_value_of_rank_0(case):
    rt = case.rt
    wave = jnp.asarray(np.complex64(1 + 2j + rt.rank))
    model = rt.distribute({"key": jax.random.key(rt.rank), "wave": wave, "size": 3 + rt.rank, "name": "a"})
    case.expect((complex(model["wave"]), model["size"], model["name"]) == (1 + 2j, 3, "a"))
    case.equal(jax.random.key_data(model["key"]), jax.random.key_data(jax.random.key(0)))


def check_steps_in_a_loop_beside_a_reduction_by_the_compiler(case):
    rt = case.rt
    params, x, y = problem(case)

    def train(differentiate, params, x, y):
        def step(params, _):
            loss, gradients = differentiate(lambda *args: errors(*args).mean())(params, x, y)
            worst = errors(params, x, y).max()
            return jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients), (loss, worst)

        return jax.lax.scan(step, params, length=100)

    expected = jax.jit(functools.partial(train, jax.value_and_grad))(params, x, y)
    ours = jax.jit(functools.partial(train, rt.value_and_grad), donate_argnums=0)
    close(case, ours(rt.distribute(params), *rt.shard_batch((x, y))), expected)


def check_process_local_batches(case):
    rt = case.rt
    params, x, y = problem(case)
    mine = [rt.tensor(np.split(whole, rt.world_size)[rt.rank]) for whole in (x, y)]
    expected = jax.value_and_grad(lambda *args: errors(*args).mean())(params, x, y)
    close(case, rt.value_and_grad(lambda *args: rt.mean(errors(*args)))(params, *mine), expected)
    close(case, rt.mean(mine[0]), x.mean())
    with case.raises(UnsupportedError, "shard_batch"):
        jax.jit(rt.mean)(mine[0])


def check_a_batch_that_cannot_be_reduced_is_reported(case):
    params, x, y = problem(case)
    step = case.rt.value_and_grad(lambda *args: errors(*args).mean())
    with case.raises(UnsupportedError, "batch must be global"):
        jax.jit(step)(params, x, y)


def check_a_model_that_hides_its_arrays_is_refused(case):
    class Plain:
        weight = jnp.ones(2)

    with case.raises(ArgumentError, "Plain, in which JAX sees no arrays"):
        case.rt.distribute(Plain())


def check_second_derivatives_are_right_or_refused(case):
    rt = case.rt
    params, x, y = problem(case)
    model, batch = rt.distribute(params), rt.shard_batch((x, y))

    def curvature(differentiate, params, batch):
        return differentiate(lambda p, batch: jnp.sqrt(errors(p, *batch).sum()))(params, batch)[1]["b"][0]

    ours, theirs = (functools.partial(curvature, each) for each in (rt.value_and_grad, jax.value_and_grad))
    close(case, jax.jit(jax.grad(ours))(model, batch), jax.jit(jax.grad(theirs))(params, (x, y)))
    with case.raises(UnsupportedError, "differentiated again"):
        jax.grad(jax.jit(ours))(model, batch)


def check_batches_are_global_and_narrowed_with_care(case):
    rt = case.rt
    whole = np.arange(ROWS)
    batch = rt.shard_batch({"ints": whole, "floats": whole / 2, "scalar": 3, "array": jnp.asarray(whole)})
    case.expect([batch[key].dtype for key in ("ints", "floats")] == [np.int32, np.float32])
    case.equal(batch["scalar"], np.int32(3))
    for key in "ints", "array":
        for device, shard in zip(rt.local_devices, batch[key].addressable_shards, strict=True):
            case.equal(shard.data, np.split(whole.astype(np.int32), len(rt.devices))[device.id])
    with case.raises(ArgumentError, "do not fit int32"):
        rt.shard_batch(whole << 28)
    with case.raises(ArgumentError, "only part.*rt.gather"):
        rt.to_numpy(batch["ints"])
    with case.raises(ArgumentError, "global tensor"):
        rt.all_reduce(batch["ints"])


def check_a_function_that_trains_or_evaluates_by_a_static_flag_resumes_its_input(case):
    rt = case.rt
    weights = rt.distribute({"w": jnp.ones(2)})
    source = [np.full((len(rt.devices), 2), number, np.float32) for number in range(6)]

    def run(weights, batch, trains):
        def loss(weights):
            return rt.mean(batch * weights["w"])

        return jax.grad(loss)(weights) if trains else loss(weights)

    step, feed = jax.jit(run, static_argnums=2), rt.shard_batches(source)
    with shared_folder(case) as path:
        for number, batch in enumerate(feed):
            jax.block_until_ready(step(weights, batch, True))
            if number == 4:
                save(rt, path, feed)
            jax.block_until_ready(step(weights, batch, False))
        rest = [int(rt.gather(batch)[0, 0]) for batch in load(rt, path, rt.shard_batches(source))]
    case.expect(rest == [5], str(rest))
