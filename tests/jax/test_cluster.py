"""Starting and ending JAX jobs."""

import signal
import tempfile
from pathlib import Path

import launching
import pytest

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
        (1, "raise KeyError('mine')", 1, "KeyError: 'mine'"),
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
