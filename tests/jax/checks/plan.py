"""Training under plans, against one device. Every rank of a job of four devices runs these."""

import functools
import math
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import small_models as small
from flax import nnx

import distcore as dc
from distcore.errors import ArgumentError, PlanError, ShardingError
from distcore_jax.parallel import fsdp

OUT, IN = {"out": "model"}, {"in": "model"}
PAIRS = {"data": 2, "model": 2}
MLP = dc.Plan(mesh=PAIRS, rules={"up": OUT, "down": {"in": "model", "out": "data"}})
FSDP = dc.Plan(fsdp="data")
ADAM = optax.adam(1e-2)

as_pure = getattr(nnx, "as_pure", None) or nnx.pure  # Its name in Flax 0.12.3.


def adam(model):
    return nnx.Optimizer(model, ADAM, wrt=nnx.Param)


def texts(case):
    tokens = case.rng.integers(0, small.VOCABULARY, (3, 2, 4, small.LENGTH), np.int32)
    return [{"tokens": pair[0], "targets": pair[1]} for pair in tokens]


def normal(case, *shape):
    return case.rng.normal(size=shape).astype(np.float32)


def close(case, actual, expected, note=""):
    case.close(actual, expected, note, rtol=1e-4, atol=1e-5)


def same_as_one_device(case, plan, kind, batches):
    outcome = case.rt.compare(plan, lambda: small.quickly(kind), adam, kind.losses, batches)
    case.expect(outcome and outcome.steps == len(batches), str(outcome))


def shardings(tree):
    return [leaf.sharding for leaf in jax.tree.leaves(tree)]


def values(model):
    return as_pure(nnx.state(model))


def pytree_losses(params, x):
    hidden = jnp.tanh(x @ params["up"]["kernel"] + params["up"]["bias"]) * params["gain"]
    return (hidden @ params["down"]["kernel"] + params["down"]["bias"] - 1) ** 2


def pytree(seed=0):
    return nnx.to_pure_dict(nnx.state(small.Mlp(seed)))


def check_llama_under_a_hybrid_plan(case):
    rules = {
        "attn.[qkv]_proj": OUT,
        "attn.o_proj": IN,
        "gate": OUT,
        "up": OUT,
        "down": IN,
        "output": ["model", "-"],
    }
    same_as_one_device(case, dc.Plan(mesh=PAIRS, rules=rules, fsdp="data"), small.Llama, texts(case))


def check_bert_under_a_tensor_plan(case):
    rules = {"attn": OUT, "up": OUT, "down": IN, "embed": IN, "position": IN}
    same_as_one_device(case, dc.Plan(mesh={"model": 4}, rules=rules), small.Bert, texts(case))


def check_linen_gpt2_on_three_axes(case):
    rules = {"attn.out": IN, "attn.*": OUT, "up": OUT, "down": IN, "embed.weight": [["fsdp", "model"], "-"]}
    plan, gpt2 = dc.Plan(mesh={"data": 1, "fsdp": 2, "model": 2}, rules=rules, fsdp="fsdp"), small.Gpt2()
    outcome = case.rt.compare(plan, gpt2.random_variables, lambda _: ADAM, gpt2.losses, texts(case))
    case.expect(outcome, str(outcome))


def check_batch_statistics_are_global(case):
    batches = [
        {"images": normal(case, 8, 4, 4, 3), "targets": np.arange(8, dtype=np.int32) % 5} for _ in range(3)
    ]
    plan = dc.Plan(mesh=PAIRS, rules={"first": OUT, "head": OUT}, fsdp="data")
    with mock.patch.object(
        fsdp, "FSDP_MIN_ELEMENTS", 1
    ):  # So that the step takes the route of a large model.
        same_as_one_device(case, plan, small.ConvNet, batches)


def check_compare_names_the_parameter_that_differs(case):
    def losses(params, x):
        # The same value either way, but only a distributed model's gain has a gradient.
        alone = jax.typeof(x).sharding.mesh.empty
        return pytree_losses(
            {**params, "gain": jax.lax.stop_gradient(params["gain"])} if alone else params, x
        )

    outcome = case.rt.compare(MLP, pytree, lambda _: ADAM, losses, [normal(case, 4, 4)])
    case.expect(not outcome and outcome.parameter == "gain", str(outcome))


def check_each_device_holds_its_share_of_a_created_model(case):
    rt = case.rt
    plan = dc.Plan(mesh=PAIRS, rules={"embed": IN, "up": OUT}, fsdp="data")
    model = rt.create(lambda: small.quickly(small.Llama), plan)
    case.expect(model.output is model.embed.embedding)
    case.close(values(rt.create(small.Mlp, MLP)), values(small.Mlp()), atol=1e-6)
    before = jax.tree.leaves(values(model))
    case.expect(
        all(a is b for a, b in zip(before, jax.tree.leaves(values(rt.distribute(model, plan))), strict=True))
    )
    state = adam(model).opt_state[0]
    for tree in nnx.state(model), state.mu, state.nu:
        for layer, name, shape in (
            ("embed", "embedding", (19, 16)),
            ("up", "kernel", (16, 23)),
            ("gate", "kernel", (16, 45)),
        ):
            (stored,) = jax.tree.leaves(tree[layer][name])
            case.expect({shard.data.shape for shard in stored.addressable_shards} == {shape}, layer)
    bare = rt.create(lambda: nnx.Dict(table=jnp.ones(1031)), dc.Plan(mesh=PAIRS, fsdp="data"))
    case.equal(bare.table, np.ones(1031, np.float32))
    if rt.rank == 0:
        case.expect("Tiled" in repr(model.up))
    if rt.world_size > 1:
        weights = np.ones(4096, np.float32)
        weights[2001] = rt.rank
        for factory, plan in (
            (lambda: small.Mlp(rt.rank), MLP),
            (lambda: {"w": weights}, FSDP),
            (lambda: {"w": 2 * jnp.asarray(weights)}, FSDP),
        ):
            with case.raises(ArgumentError, "another model on rank 1"):
                rt.create(factory, plan)
    with case.raises(ArgumentError, "must work under jax.jit"):
        rt.create(lambda: {"w": np.asarray(jnp.ones(4))}, FSDP)


def check_nnx_keeps_its_layout_and_compiles_once(case):
    """Also with ranks that start apart, clipping, and an optimizer that averages over elements."""
    rt, x = case.rt, normal(case, 4, 4)
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.adafactor(0.1, min_dim_size_to_factor=2))

    def train(model, optimizer, x):
        traces = []

        @nnx.jit
        def step(model, optimizer, x):
            traces.append(None)
            optimizer.update(model, nnx.grad(lambda model: model.losses(x).mean())(model))

        before = shardings(nnx.state((model, optimizer)))
        for _ in range(3):
            step(model, optimizer, x)
        case.expect(len(traces) == 1 and shardings(nnx.state((model, optimizer))) == before)
        return values(model)

    model = small.Mlp()
    expected = train(model, nnx.Optimizer(model, tx, wrt=nnx.Param), x)
    model = small.Mlp(rt.rank)
    pair = rt.distribute(model, MLP, optimizer=nnx.Optimizer(model, tx, wrt=nnx.Param))
    close(case, train(*pair, rt.shard_batch(x)), expected, "made before")
    model = rt.distribute(small.Mlp(rt.rank), MLP)
    close(
        case, train(model, nnx.Optimizer(model, tx, wrt=nnx.Param), rt.shard_batch(x)), expected, "made after"
    )


def check_pytrees_keep_their_layout(case):
    rt, x = case.rt, normal(case, 4, 4)

    def mean_loss(params, x):
        return pytree_losses(rt.untile(params), x).mean()

    def train(differentiate, tx, params, state, x):
        @jax.jit
        def step(params, state, x):
            updates, state = tx.update(differentiate(mean_loss)(params, x)[1], state, params)
            return optax.apply_updates(params, updates), state

        before = shardings((params, state[0].mu))
        for _ in range(2):
            params, state = step(params, state, x)
        case.expect(shardings((params, state[0].mu)) == before, differentiate.__name__)
        return params, step._cache_size()

    expected, _ = train(jax.value_and_grad, ADAM, pytree(), ADAM.init(pytree()), x)
    params, tx = rt.distribute(pytree(rt.rank), MLP, optimizer=ADAM)
    batch = rt.shard_batch(x)
    close(case, train(jax.value_and_grad, tx, params, tx.init(params), batch), (expected, 1))
    close(case, train(jax.value_and_grad, ADAM, params, ADAM.init(params), batch)[0], expected)
    params, state = rt.distribute(pytree(), MLP, optimizer=ADAM.init(pytree()))
    close(case, train(rt.value_and_grad, ADAM, params, state, batch), (expected, 1))
    with case.raises(ShardingError, "Adafactor.*optimizer="):
        optax.adafactor(0.1).init(params)


def check_eager_gradients_and_assignment(case):
    rt, x = case.rt, normal(case, 4, 4)
    plan = dc.Plan(mesh=PAIRS, rules={"*": OUT})
    model, alone = (
        small.quickly(lambda: nnx.Sequential(nnx.Linear(4, 5, rngs=nnx.Rngs(0)))) for _ in range(2)
    )
    rt.distribute(model, plan)
    for each in model, alone:
        each.layers[0].bias[1] = 2.0
        nnx.update(each.layers[0], {"kernel": np.eye(4, 5, dtype=np.float32)})
    kernel, whole = model.layers[0].kernel, np.eye(4, 5, dtype=np.float32)
    rt.wrap(kernel).assign(whole)
    case.expect(isinstance(kernel.get_raw_value(), dc.Tiled) and isinstance(rt.gather(kernel), np.ndarray))
    case.expect((spec := rt.spec_of(kernel)).dims == (None, "model"))
    case.equal(rt.local_shards(kernel), [whole[spec.slices(whole.shape, d.id)] for d in rt.local_devices])
    result = rt.value_and_grad(lambda model, x: model(x).sum())(model, rt.shard_batch(x))
    expected = nnx.value_and_grad(lambda model: model(x).sum())(alone)
    close(case, as_pure(result), as_pure(expected))
    close(case, rt.global_norm(result[1]), optax.tree.norm(expected[1]))


def check_a_fully_sharded_step_never_holds_the_whole_model(case):
    rt, shape, layers = case.rt, (512, 513), 8
    whole = [normal(case, *shape) / 23 for _ in range(layers)]
    x = normal(case, 4, 512)

    def loss(params, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w)[:, 1:], params, x).mean()

    arguments = rt.distribute(whole, FSDP), rt.shard_batch(x)
    step = jax.jit(rt.value_and_grad(loss)).lower(*arguments).compile()
    share = step.memory_analysis().temp_size_in_bytes / (4 * layers * math.prod(shape))
    case.expect(share < 0.6, f"a step needs room for {share:.2f} of the model")
    case.close(step(*arguments), jax.jit(jax.value_and_grad(loss))(whole, x), rtol=1e-3, atol=1e-7)


def check_a_plan_may_keep_its_gathered_weights(case):
    rt, whole, x = case.rt, [normal(case, 512, 512) / 23 for _ in range(2)], normal(case, 4, 512)

    def loss(params, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x).mean()

    for reshard, gathers in ((True, 3), (False, 2)):  # The first layer's input needs no gradient.
        plan = dc.Plan(fsdp="data", reshard_after_forward=reshard)
        arguments = rt.distribute(whole, plan, algorithm="native"), rt.shard_batch(x)
        step = jax.jit(rt.value_and_grad(loss)).lower(*arguments).compile()
        case.expect(step.as_text().count(" all-gather(") == gathers, f"{reshard=}")
    case.close(step(*arguments), jax.jit(jax.value_and_grad(loss))(whole, x), rtol=1e-3, atol=1e-7)


def check_stacked_layers_under_scan(case):
    rt, x = case.rt, normal(case, 4, 5)

    def build():
        return small.quickly(lambda: nnx.vmap(lambda _: nnx.Linear(5, 5, rngs=nnx.Rngs(0)))(jnp.arange(3)))

    def loss(model, x):
        return nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)(x, model).sum()

    model = rt.distribute(build(), dc.Plan(mesh=PAIRS, rules={"kernel": OUT}))
    result = nnx.jit(rt.value_and_grad(loss))(model, rt.shard_batch(x))
    close(case, as_pure(result), as_pure(nnx.jit(nnx.value_and_grad(loss))(build(), x)))


def check_dropout_draws_the_mask_of_one_device(case):
    """So it differs between rows, and every copy of a row agrees."""
    rt, ones = case.rt, np.ones((4, 32), np.float32)
    apply = nnx.jit(lambda layer, x: layer(x))
    expected = np.asarray(apply(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), ones))
    layer = rt.distribute(nnx.Dropout(0.5, rngs=nnx.Rngs(rt.rank)), dc.Plan(mesh=PAIRS))
    for shard in apply(layer, rt.shard_batch(ones)).addressable_shards:
        case.equal(shard.data, expected[shard.index])
    case.expect((expected[:2] != expected[2:]).any())


def check_bad_plans_and_unused_choices_are_reported(case):
    rt = case.rt
    with case.raises(PlanError, "'attn.k_proj'.*through an attention head"):
        rt.create(small.Llama, dc.Plan(mesh={"model": 4}, rules={"attn.k_proj": OUT}))
    with case.raises(PlanError, "through an attention head"):
        rt.create(small.Bert, dc.Plan(mesh=PAIRS, rules={"attn.query.kernel": ["-", "-", "model"]}))
    with case.raises(PlanError, "'upp'.*nearest path is 'up'"):
        rt.distribute(small.Mlp(), dc.Plan(mesh=PAIRS, rules={"upp": OUT}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = rt.distribute(small.Mlp(), MLP, compression="bf16")
    case.expect(any("compression" in str(warning.message) for warning in caught))
    for other in None, dc.Plan(mesh=PAIRS, rules={"up": IN}):
        with case.raises(ArgumentError, "laid"):
            rt.distribute(model, other)
