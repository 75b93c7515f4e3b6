"""Loading other libraries' files into a model under fsdp on two processes, against each library's own way.

    python tests/benchmarks/foreign.py torch jax tensorflow

A model has about 256 MiB of float32 weights, and the files are in the page cache. The contestants take turns,
and a time is the median of the slowest rank's. "Read" is what a rank's system calls read, as a share of the
weights.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from race import jobs, report
from race.figures import on_slowest_rank

import distcore as dc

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


FILES = {"torch": on_torch, "jax": on_jax, "tensorflow": on_tensorflow}


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def timed(rt, function, *arguments):
    """Return the most seconds, and the most bytes read, of any rank."""
    before = bytes_read()
    return on_slowest_rank(rt, lambda: function(*arguments), lambda: bytes_read() - before)[1:]


def measure(backend, folder):
    results = {}
    with dc.init(backend) as rt:
        for name, path, model, theirs in FILES[backend](rt, folder):
            rounds = [
                (*timed(rt, dc.checkpoint.load, rt, path, model), timed(rt, theirs, path)[0])
                for _ in range(ROUNDS + 1)
            ]
            ours, read, peer = np.median(rounds[1:], axis=0)
            if rt.rank == 0:
                results[name] = (
                    ours,
                    ours / peer,
                    read / sum(x.nbytes for x in dc.checkpoint.read(path).values()),
                )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="+", choices=FILES)
    backends = parser.parse_args().backends
    report.heading("Files", "distcore, s", "Over the library's time", "Read")
    for backend in backends:
        with tempfile.TemporaryDirectory() as folder:
            for name, figures in jobs.on_ranks(2, measure, backend, Path(folder), pinned=False).items():
                report.row(name, *figures)


if __name__ == "__main__":
    main()
