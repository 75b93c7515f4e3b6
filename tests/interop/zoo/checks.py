"""Each framework saves one model and its optimizers, and then each loads what all have saved.

The model is trained and judged whole, in each process. On the way it passes through sharded ones.
"""

import importlib
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

import distcore as dc

RULES = {"embed": {"in": "model"}, "square": {"out": "model"}, "dense": {"out": "model"}}
_RNG = np.random.default_rng(1)
ARRAYS = {
    "weight": _RNG.normal(size=(5, 5)).astype(np.float32),
    "half": _RNG.normal(size=(7, 3)).astype(ml_dtypes.bfloat16),
    "mask": _RNG.random((2, 9)) < 0.5,
    "long": _RNG.integers(2**62, size=(3, 4)),
    "empty": np.zeros((0, 2), np.float32),
    "scalar": np.array(np.pi),
}


def folder(*parts):
    return Path(os.environ["ZOO_FOLDER"], *parts)


def zoo_of(case):
    return importlib.import_module(f"on_{case.rt.backend.name}")


def fresh(case, seed, plan=None):
    model = zoo_of(case).build(seed)
    model = model if plan is None else case.rt.distribute(model, plan)
    return {"model": model, **zoo_of(case).optimizers(model)}


def sharded_arrays(case, dims, factor):
    mesh = case.rt.mesh(data=-1)
    return {
        name: case.rt.shard((array * factor).astype(array.dtype), dc.ShardingSpec(mesh, dims[: array.ndim]))
        for name, array in ARRAYS.items()
    }


def observe(case, state):
    """Return what no layout shows in: the sorted weights, and the outputs now and after each optimizer."""
    zoo, rt, model = zoo_of(case), case.rt, state["model"]
    seen = {"weights": np.sort(np.concatenate([rt.to_numpy(x).ravel() for x in zoo.weights(model)]))}
    for stage in "loaded", "sgd", "adam":
        if stage != "loaded":
            zoo.step(model, state[stage])
        seen |= {f"{stage}.{name}": rt.to_numpy(output) for name, output in zoo.outputs(model).items()}
    return seen


def check_saving(case):
    rt, name = case.rt, case.rt.backend.name
    whole = fresh(case, 0)
    for optimizer in "adam", "sgd", "adam", "sgd":
        zoo_of(case).step(whole["model"], whole[optimizer])
    dc.checkpoint.save(rt, folder(name, "whole"), whole)
    split = fresh(case, 1, dc.Plan({"data": 2, "model": 2}, RULES | {"attn": {"out": "model"}}, fsdp="data"))
    split = dc.checkpoint.load(rt, folder(name, "whole"), split)
    others = {
        "arrays": sharded_arrays(case, ("data", None), 1),
        "step": 4,
        "random": dc.checkpoint.GlobalGenerators(),
    }
    dc.checkpoint.save(rt, folder(name, "split"), split | others)
    seen = observe(case, whole)
    if rt.rank == 0:
        np.savez(folder(name, "seen.npz"), **seen)


def load_from(case, saver):
    rt, zoo = case.rt, zoo_of(case)
    split = fresh(case, 2, dc.Plan({"model": -1}, RULES, batch=()))
    others = {
        "arrays": sharded_arrays(case, (None, "data"), 0),
        "step": 0,
        "random": dc.checkpoint.GlobalGenerators(),
    }
    loaded = dc.checkpoint.load(rt, folder(saver, "split"), split | others, flattened={})
    case.equal(loaded["arrays"], ARRAYS)
    case.expect(loaded["step"] == 4 and loaded["model"] is split["model"])
    specs = [tuple(map(rt.spec_of, pair)) for pair in zoo.moments(split["model"], split["adam"])]
    case.expect(
        all(own == slot for own, slot in specs) and sum(not own.is_replicated for own, _ in specs) == 5
    )

    again = folder(saver, f"again-{rt.backend.name}")
    dc.checkpoint.save(rt, again, split)
    seen, wanted = (
        observe(case, dc.checkpoint.load(rt, again, fresh(case, 3))),
        np.load(folder(saver, "seen.npz")),
    )
    case.equal(seen["weights"], wanted["weights"])
    for name in wanted:
        case.close(seen[name], wanted[name], name, rtol=1e-4, atol=1e-4)


def check_loading_what_the_others_export(case):
    """An export in PyTorch's layout has what a load into its model gives."""
    if case.rt.backend.name != "torch":
        return
    for saver in "jax", "tensorflow":
        path = folder(saver, f"export-{case.rt.rank}.safetensors")
        dc.checkpoint.export(folder(saver, "split"), path, select="model", layout="torch", flattened={})
        model = dc.checkpoint.load(case.rt, folder(saver, "whole"), fresh(case, 4), flattened={})["model"]
        exported = safetensors.numpy.load_file(path)
        for name, tensor in model.state_dict().items():
            if not name.startswith("attn.") and tensor.is_floating_point():
                case.equal(tensor, exported[name])


def check_loading_from_torch(case):
    load_from(case, "torch")


def check_loading_from_jax(case):
    load_from(case, "jax")


def check_loading_from_tensorflow(case):
    load_from(case, "tensorflow")


def check_saving_a_model_that_flattens(case):
    zoo = zoo_of(case)
    state = zoo.flattening(0)
    zoo.step(state["model"], state["adam"])
    dc.checkpoint.save(case.rt, folder(case.rt.backend.name, "flattening"), state)
    zoo.step(state["model"], state["adam"])
    if case.rt.rank == 0:
        np.save(folder(case.rt.backend.name, "flattening.npy"), zoo.flattened_output(state["model"]))


def check_loading_a_model_that_flattens(case):
    rt, zoo = case.rt, zoo_of(case)
    layers = {"model.down": {"in": 3}, "model.up": {"out": 2}}
    for saver in "torch", "jax", "tensorflow":
        path, state = folder(saver, "flattening"), zoo.flattening(1)
        if (saver == "torch") != (rt.backend.name == "torch"):
            with case.raises(dc.CheckpointError, r"flattened={'model.down': {'in': 3}}"):
                dc.checkpoint.load(rt, path, state)
        dc.checkpoint.load(rt, path, state, flattened=layers)
        zoo.step(state["model"], state["adam"])
        case.close(zoo.flattened_output(state["model"]), np.load(f"{path}.npy"), saver, rtol=1e-4, atol=1e-4)


def check_loading_a_schedule_needs_a_count_of_steps(case):
    if case.rt.backend.name != "torch":
        state = fresh(case, 5)
        state["sgd"] = zoo_of(case).scheduled_sgd(state["model"])
        with case.raises(dc.CheckpointError, r"1 missing.*'sgd\.(iterations|.*count)'"):
            dc.checkpoint.load(case.rt, folder("torch", "whole"), state, flattened={})
