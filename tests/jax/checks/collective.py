"""What is particular to JAX in collectives. Every rank of a job runs these."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import distcore as dc
from distcore.errors import MismatchError, UnsupportedError

ALGORITHMS = ("auto", "native")


def check_results_stay_where_their_inputs_were(case):
    rt = case.rt
    last = jax.local_devices()[-1]
    for algorithm in ALGORITHMS:
        placed = rt.all_reduce(jax.device_put(jnp.ones(3), last), algorithm=algorithm)
        case.expect(placed.devices() == {last} and placed.committed, algorithm)
        free = rt.all_reduce(jnp.ones(3), algorithm=algorithm)
        case.equal(free * rt.distribute(jnp.ones(3)), np.full(3, rt.world_size, np.float32), algorithm)


def check_pytree_nodes_are_nests(case):
    rt = case.rt
    total = rt.all_reduce(nnx.State({"w": nnx.Param(jnp.ones(2))}))
    case.expect(isinstance(total, nnx.State) and isinstance(total["w"], nnx.Param))
    case.equal(total["w"][...], np.full(2, rt.world_size, np.float32))


def check_wide_values_need_no_x64(case):
    rt = case.rt
    for algorithm in ALGORITHMS:
        gathered = rt.all_gather(rt.tensor(np.int64(2**60 + rt.rank)), algorithm=algorithm)
        case.equal(gathered, 2**60 + np.arange(rt.world_size), algorithm)
    case.close(rt.mean(np.array([1 + 2.0**-40])), np.float64(1 + 2.0**-40), rtol=1e-15, atol=0)
    case.expect(jnp.arange(2).dtype == np.int32)


def check_collectives_under_jit_are_refused(case):
    for algorithm in ALGORITHMS:
        with case.raises(UnsupportedError, "rt.value_and_grad"):
            jax.jit(lambda x, algorithm=algorithm: case.rt.all_reduce(x, algorithm=algorithm))(1.0)
        with case.raises(UnsupportedError, "rt.value_and_grad"):
            jax.jit(lambda algorithm=algorithm: case.rt.barrier(algorithm=algorithm))()


def check_a_second_runtime_reuses_jax(case):
    with dc.init("jax", timeout=60) as again:
        case.equal(again.all_reduce(jnp.ones(()), algorithm="native"), np.float32(again.world_size))


def check_a_started_reduction_survives_donation(case):
    rt = case.rt
    for start in (
        rt.start_all_reduce,
        lambda x: dc.BatchAllReduce(rt, num_splits=1).start([[x]] * len(rt.local_devices)),
    ):
        value = rt.tensor(np.ones(3, np.float32))
        handle = start(value)
        value.delete()
        case.expect(float(jax.tree.leaves(handle.wait())[0][0]) in (rt.world_size, len(rt.devices)))


def check_a_twin_of_a_deferring_model_is_refused(case):
    first = case.rt.distribute({"twin": np.ones(2, np.float32)}, defer=True)
    with case.raises(dc.UnsupportedError, "cannot tell the two apart"):
        case.rt.distribute({"twin": np.ones(2, np.float32)})
    case.rt.flush_gradients(first)
    case.rt.distribute({"twin": np.ones(2, np.float32)})


def check_compiled_gradients_are_compared_when_traced(case):
    rt = case.rt
    model = rt.distribute({"w": np.ones(2, np.float32)})

    def compiled():
        return jax.jit(rt.value_and_grad(lambda model, x: rt.mean(x @ model["w"])))

    def batch(rows):
        return rt.shard_batch(np.ones((rows * len(rt.devices), 2), np.float32))

    step = compiled()
    with case.raises(MismatchError, "shape.*value_and_grad.*collective.py"):
        step(model, [batch(5), batch(6)][rt.rank > 0])
    for turn in range(2):
        step = compiled() if turn == rt.rank else step
        case.equal(step(model, batch(1)), (np.float32(2), {"w": np.ones(2, np.float32)}))


def check_one_rank_may_trace_a_gradient_through_a_layout_again(case):
    rt = case.rt
    spec = dc.ShardingSpec(dc.Mesh.over(rt.devices, {"x": -1}), ["x"])
    x = rt.shard(np.ones(len(rt.devices), np.float32), spec)
    step = None
    for turn in range(2):
        if turn in (0, rt.rank):
            step = jax.jit(jax.grad(lambda x: rt.reshard(3 * x, spec).sum()))
        case.equal(step(x), np.full(len(rt.devices), 3, np.float32))


def check_every_rank_shows_a_step_to_its_runtimes_in_one_order(case):
    with contextlib.ExitStack() as stack:
        *_, rt = (stack.enter_context(dc.init("jax", timeout=120)) for _ in range(3))
        batch = rt.shard_batch(np.ones(12, np.float32))
        case.close(rt.gather(jax.jit(lambda x, y: (x * y).sum())(batch, np.float32(2))), np.float32(24))
