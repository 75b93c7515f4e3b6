"""The shared-memory kernel in compiled code. Every rank of a job with one device per process runs these."""

import re
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import distcore as dc
from distcore_jax.parallel import fsdp


def rows_of(case, columns):
    spec = dc.ShardingSpec(case.rt.mesh(x=-1), ["x"])
    array = case.random((case.rt.world_size**2, columns))
    return spec, array, case.rt.shard(array, spec)


def left_to_xla(program):
    """Return the result type of each collective in a compiled program."""
    return re.findall(r"= (.*) (?:all-[-\w]+|reduce-scatter|collective-permute)\(", program.as_text())


def check_manual_collectives_take_the_kernel_both_ways(case):
    rt, (spec, array, tensor) = case.rt, rows_of(case, 2)

    def value_and_gradient(algorithm):
        def mix(x):
            options = {"axis": "x", "algorithm": algorithm}
            x = rt.all_reduce(x, **options) + rt.all_to_all(x, **options) * rt.broadcast(x, 1, **options)
            return rt.reduce_scatter(rt.all_gather(x, **options) * rt.axis_index("x"), **options)

        def both(x):
            result, transpose = jax.vjp(rt.manual(mix, spec, spec), x)
            return result, *transpose(x)

        return jax.jit(both).lower(tensor).compile()

    shared, native = value_and_gradient("auto"), value_and_gradient("native")
    case.equal(shared(tensor), [rt.gather(each) for each in native(tensor)])
    case.expect(left_to_xla(shared) == ["s32[]"] * 10, "each call has an idle collective, which orders it")
    case.expect("callback" not in native.as_text())
    case.expect("reduce-scatter(" not in native.as_text(), "gloo's own gives a wrong sum now and then")
    total = jax.vmap(rt.manual(lambda x: rt.all_reduce(x, axis="x"), spec, spec))
    summed = np.tile(sum(np.split(array, rt.world_size)), (rt.world_size, 1))
    case.equal(total(jnp.stack([tensor, -tensor])), np.stack([summed, -summed]), "vmap")
    columns = dc.ShardingSpec(spec.mesh, [None, "x"])
    squares = jax.jit(jax.grad(lambda x: jnp.sum(rt.untile(rt.reshard(x, columns, source=spec)) ** 2)))
    case.equal(squares(tensor), 2 * array, "reshard")


def check_the_kernel_and_xla_keep_one_order(case):
    """Independent collectives, whose inputs are ready in another order on each rank."""
    rt, (spec, array, tensor) = case.rt, rows_of(case, 1 << 16)
    size, algorithms = rt.world_size, ["auto", "native", "auto", "auto", "native", "auto"]

    def late(x, number):
        def wait(x):
            time.sleep(0.005 * ((rt.rank + number) % size))
            return x

        return jax.pure_callback(wait, x, x) + number

    def body(x):
        totals = [rt.all_reduce(late(x, i), axis="x", algorithm=each) for i, each in enumerate(algorithms)]
        return *totals, rt.all_gather(late(x, 1), axis="x")

    run = jax.jit(rt.manual(body, spec, dc.ShardingSpec(spec.mesh, [])))
    expected = [*(sum(np.split(array + i, size)) for i in range(len(algorithms))), array + 1]
    for results in [run(tensor) for _ in range(5)]:
        case.equal(list(results), expected)


def check_nothing_slow_stands_beside_a_call(case):
    """XLA would hand it to another thread, and start the next collective meanwhile."""
    rt, (spec, array, tensor) = case.rt, rows_of(case, 2 * case.rt.world_size)
    gather = rt.manual(lambda x: rt.all_gather(x.T, axis="x"), spec, dc.ShardingSpec(spec.mesh, []))
    program = jax.jit(gather).lower(tensor).compile()
    case.equal(program(tensor), np.concatenate([part.T for part in np.split(array, rt.world_size)]))
    branches = [text for text in program.as_text().split("\n\n") if "custom-call(" in text]
    case.expect(bool(branches))
    for text in branches:
        case.expect(not re.search(r"= f32\S* (copy|transpose|fusion)\(", text), text)


def check_a_loop_with_a_collective_beside_another_is_left_to_xla(case):
    """XLA would start the second at some turn of the loop, which need not be the same on all ranks."""
    rt, (spec, array, tensor) = case.rt, rows_of(case, 2)
    total, size = rt.manual(lambda x: rt.all_reduce(x, axis="x"), spec, spec), rt.world_size
    summed = np.tile(sum(np.split(array, size)), (size, 1))

    def looped(x):
        return jax.lax.scan(lambda carried, _: (total(carried), None), x, length=2)[0]

    for function, expected, shared in (
        (looped, size * summed, True),
        (lambda x: [total(x), looped(x)], [summed, size * summed], False),
    ):
        program = jax.jit(function).lower(tensor).compile()
        case.equal(program(tensor), expected)
        case.expect((left_to_xla(program) == ["s32[]"]) == shared, str(left_to_xla(program)))
        case.expect(("callback" in program.as_text()) == shared)


def check_plans_exchange_through_the_kernel(case):
    rt, width = case.rt, 12 * case.rt.world_size
    shapes = {"kernel": (width, width), "bias": (width,)}
    params = {name: {key: case.random(shapes[key]) / 64 for key in shapes} for name in ("up", "down")}
    batch = case.random((2 * rt.world_size, 2, width))

    def loss(params, x):
        for layer in params["up"], params["down"]:
            x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
        return jnp.mean(x**2)

    expected = jax.jit(jax.value_and_grad(loss))(params, batch)
    rules = {"up": {"out": "model"}, "down": {"in": "model"}}
    for plan in dc.Plan(mesh={"model": -1}, rules=rules), dc.Plan(fsdp="data"):
        arguments = rt.distribute(params, plan), rt.shard_batch(batch)
        with mock.patch.object(fsdp, "FSDP_MIN_ELEMENTS", 1):
            step = jax.jit(rt.value_and_grad(loss)).lower(*arguments).compile()
        case.close(step(*arguments), expected, str(plan), rtol=1e-4, atol=1e-6)
        case.expect(not any(re.search(r"\[\d", each) for each in left_to_xla(step)), str(left_to_xla(step)))
