"""Loading other libraries' files into a model under fsdp on two processes, against each library's own way.

    python tests/benchmarks/foreign.py [torch] [jax] [tensorflow]

A model has about 256 MiB of float32 weights, and the files are in the page cache. The contestants take turns,
and a time is the median of the slowest rank's. "Read" is what a rank's system calls read, as a share of the
weights.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import distcore as dc
from distcore.launch import LocalJob, launch

SIDE, COUNT, ROUNDS = 2048, 16, 3
PLAN = dc.Plan(fsdp="data")


def on_torch(rt, folder):
    import torch
    import torch.distributed.checkpoint as dcp
    import transformers

    transformers.logging.disable_progress_bar()
    model = rt.distribute(torch.nn.Sequential(*(torch.nn.Linear(SIDE, SIDE) for _ in range(COUNT))), PLAN)
    torch.save(model.state_dict(), folder / f"{rt.rank}.pt")
    dcp.save(model.state_dict(), checkpoint_id=folder / "distributed")
    yield (
        "torch.save",
        folder / "0.pt",
        model,
        lambda path: model.load_state_dict(torch.load(path, mmap=True)),
    )
    yield (
        "distributed",
        folder / "distributed",
        model,
        lambda p: dcp.load(model.state_dict(), checkpoint_id=p),
    )

    sizes = {"hidden_size": 512, "intermediate_size": 2560, "num_hidden_layers": 2, "vocab_size": 512}
    experts = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    if rt.rank == 0:
        experts.save_pretrained(folder / "mixtral")
    experts = rt.distribute(experts, PLAN)

    def pretrained(path):
        experts.load_state_dict(transformers.MixtralForCausalLM.from_pretrained(path).state_dict())

    yield "save_pretrained", folder / "mixtral", experts, pretrained


def on_jax(rt, folder):
    import jax
    import orbax.checkpoint as ocp

    random = np.random.default_rng(0)
    params = rt.distribute(
        {f"w{n}": jax.numpy.asarray(random.random((SIDE, SIDE), "f")) for n in range(COUNT)}, PLAN
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", params)
        checkpointer.wait_until_finished()
        yield "Orbax", folder / "orbax", params, lambda path: checkpointer.restore(path, params)


def on_tensorflow(rt, folder):
    import keras

    model = keras.Sequential([keras.Input((SIDE,)), *(keras.layers.Dense(SIDE) for _ in range(COUNT))])
    model.save_weights(folder / f"{rt.rank}.weights.h5")
    yield "Keras", folder / "0.weights.h5", (model := rt.distribute(model, PLAN)), model.load_weights


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def timed(rt, function, *arguments):
    rt.barrier()
    before, start = bytes_read(), time.perf_counter()
    function(*arguments)
    figures = time.perf_counter() - start, bytes_read() - before
    return np.max(rt.backend.job.exchange(figures), axis=0)


def rank(backend, folder):
    with dc.init(backend) as rt:
        for name, path, model, theirs in globals()[f"on_{backend}"](rt, Path(folder)):
            rounds = [
                (*timed(rt, dc.checkpoint.load, rt, path, model), timed(rt, theirs, path)[0])
                for _ in range(ROUNDS + 1)
            ]
            ours, read, peer = map(statistics.median, zip(*rounds[1:], strict=True))
            if rt.rank == 0:
                share = read / sum(x.nbytes for x in dc.checkpoint.read(path).values())
                print(f"{name:16} {ours:.2f} s, {ours / peer:.2f} times the library's; read {share:.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        rank(*sys.argv[2:])
    else:
        for backend in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, os.path.abspath(__file__), "--rank", backend, folder]
                if code := launch(LocalJob(command, 2, pin=False), timeout=1800):
                    sys.exit(code)
