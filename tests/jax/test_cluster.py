"""Starting and ending JAX jobs."""

import contextlib
import signal
import sys
import tempfile
from pathlib import Path

import launching
import pytest

from distcore.cluster import Address

PRELUDE = """
import os, signal, sys, time
sys.modules["flax"] = sys.modules["optax"] = None
import jax, jax.numpy as jnp, numpy as np, distcore as dc
"""


def run(program, processes=2):
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "job.py")).write_text(PRELUDE + program)
        ending = launching.run(
            *launching.distcore_run(f"-n{processes}", "--backend=jax", script), timeout=120
        )
    return ending.code, ending.output


def test_rank_0_may_finish_first():
    program = """
rt = dc.init()
step = rt.value_and_grad(lambda w, x: rt.mean(w * x))
loss, _ = step(rt.distribute(jnp.ones(())), rt.shard_batch(np.arange(4.0)))
if rt.rank == 0:
    sys.exit()
time.sleep(4)
print(loss + 1)
"""
    assert run(program) == (0, "[1] 2.5\n")


def test_the_thread_of_an_earlier_job_cannot_run_its_programs_in_a_later_one():
    program = """
from concurrent.futures import ThreadPoolExecutor
with dc.init() as rt:
    mean, x = jax.jit(rt.mean), rt.shard_batch(np.arange(4.0))
    assert mean(x) == 1.5
with ThreadPoolExecutor(1) as pool, pool.submit(dc.init).result():
    try:
        mean(x)
    except dc.DistcoreError:
        print("refused")
"""
    code, output = run(program)
    assert (code, output.count("refused")) == (0, 2), output


def test_steps_whose_results_are_dropped_end_before_their_rank():
    program = """
with dc.init() as rt:
    step = jax.jit(rt.value_and_grad(lambda w, x: rt.mean(x @ w)))
    args = rt.distribute(jnp.ones((256, 256))), rt.shard_batch(np.ones((256, 256), np.float32))
    jax.block_until_ready(step(*args))
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: x @ args[0] / 256, x))
    if rt.rank == 0:
        time.sleep(1)
        print([float(step(args[0], slow(args[1]))[0]) for _ in range(3)])
    else:
        for _ in range(3):
            step(args[0], slow(args[1]))
    jax.config.update("jax_disable_jit", True)
"""
    assert run(program) == (0, "[0] [256.0, 256.0, 256.0]\n")


@pytest.mark.parametrize(
    ("rank", "ending", "code", "text"),
    [
        (0, "sys.exit(7)", 7, ""),
        pytest.param(1, "raise KeyError('mine')", 1, "KeyError: 'mine'", marks=pytest.mark.full),
        (1, "os.kill(os.getpid(), signal.SIGTERM)", 128 + signal.SIGTERM, ""),
    ],
)
def test_a_failing_rank_does_not_wait_for_the_others(rank, ending, code, text):
    exit_code, output = run(f"rt = dc.init()\nif rt.rank == {rank}: {ending}\ntime.sleep(600)")
    assert exit_code == code, output
    assert text in output


def test_a_missing_rank_is_an_error():
    program = """
rt = dc.init(timeout=10)
step = rt.value_and_grad(lambda w, x: rt.mean(w * x))
args = rt.distribute(jnp.ones(())), rt.shard_batch(np.arange(4.0))
if rt.rank == 0:
    for call, kind in [
        (lambda: step(*args), dc.errors.CommunicationError),
        (lambda: jax.block_until_ready(jax.jit(step)(*args)), dc.errors.CommunicationError),
        (lambda: rt.all_reduce(1.0, algorithm="native"), dc.errors.CommunicationError),
    ]:
        try:
            call()
        except kind:
            print("noticed")
"""
    exit_code, output = run(program)
    assert (exit_code, output.count("noticed")) == (0, 3), output


def test_init_after_jax_has_started():
    program = """
jnp.ones(1)
print(dc.init(cluster=dc.Cluster()).all_reduce(2))
for options in {"cluster": dc.Cluster(), "devices_per_process": 2}, {}:
    try:
        dc.init(**options)
    except dc.DistcoreError as error:
        print(error)
"""
    exit_code, output = run(program)
    assert (exit_code, output.count("] 2\n"), output.count("Call dc.init before")) == (0, 2, 4), output


def test_ranks_need_not_be_jaxs_process_indices():
    """A TPU slice assigns the indices. Here the program does."""
    program = """
address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
index = 1 - int(os.environ["RANK"])
from distcore_jax import _private
jax.distributed.initialize(address, 2, index, None, "deactivate", coordinator_bind_address=address)
_private.bind_gloo("127.0.0.1")
with dc.init() as rt:
    batch = rt.shard_batch(np.arange(4.0))
    loss, gradient = rt.value_and_grad(lambda w, x: rt.mean(w * x * x))(rt.distribute(jnp.ones(())), batch)
    print(batch.addressable_data(0), loss, gradient, rt.all_gather(jnp.array([rt.rank])).ravel())
"""
    code, output = run(program)
    assert code == 0, output
    assert {"[0] [0. 1.] 3.5 3.5 [0 1]", "[1] [2. 3.] 3.5 3.5 [0 1]"} <= set(output.splitlines())


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (
            "jax.config.update('jax_platforms', 'cuda')",
            "JAX_PLATFORMS is 'cuda', but JAX finds no such device",
        ),
        (
            "from jax._src import xla_bridge as x; x.register_backend_factory('other', x.make_cpu_client)\n"
            "jax.config.update('jax_platforms', 'other'); jnp.ones(1)",
            "sum 2",
        ),
    ],
    ids=["absent", "started"],
)
def test_platforms_without_the_cpu(start, expected):
    _, output = run(f"{start}\nprint('sum', dc.init().all_reduce(2))", processes=1)
    assert expected in output


PODS = {
    "jax": "JAX_PROCESS_ID={rank} JAX_NUM_PROCESSES=2 JAX_COORDINATOR_ADDRESS=127.0.0.1:{port}",
    "torch": "PET_NODE_RANK={rank} PET_NNODES=2 PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT={port}",
    "tpu": "TPU_WORKER_ID={rank} TPU_WORKER_HOSTNAMES=a,b DISTCORE_COORDINATOR=127.0.0.1:{port}",
    "mpi": "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1 "
    "MASTER_ADDR=127.0.0.1 MASTER_PORT={port}",
}


@pytest.mark.parametrize(
    "kind", ["tpu", *(pytest.param(kind, marks=pytest.mark.full) for kind in ("jax", "torch", "mpi"))]
)
def test_processes_that_a_scheduler_starts_are_one_job_and_number_themselves_on_their_host(kind):
    program = (
        PRELUDE + "with dc.init() as rt: print(rt.all_reduce(rt.rank + 1), rt.backend.job.cluster.local_rank)"
    )
    port = Address.free().port
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(2):
            environ = dict(pair.split("=") for pair in PODS[kind].format(rank=rank, port=port).split())
            environ["JAX_PLATFORMS"] = "cpu"
            processes.append(
                stack.enter_context(launching.Process(sys.executable, "-c", program, environ=environ))
            )
        endings = [process.wait(120) for process in processes]
    assert [ending.stdout for ending in endings] == ["3 0\n", "3 1\n"], endings


def test_a_process_that_is_alone_on_its_host_takes_all_accelerators():
    """CPU devices stand in for them."""
    program = """
jax.config.update("jax_num_cpu_devices", 4)
for platform, options in ("cpu", {}), ("gpu", {"devices_per_process": 1}), ("gpu", {}):
    jax.default_backend = lambda: platform
    with dc.init(**options) as rt:
        batch = rt.shard_batch(np.arange(8.0))
        print(len(rt.devices), len(batch.addressable_shards), rt.mean(batch))
"""
    assert run(program, processes=1) == (0, "[0] 1 1 3.5\n[0] 1 1 3.5\n[0] 4 4 3.5\n")
