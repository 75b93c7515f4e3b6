"""Loaders resume with persistent workers, and after epochs that are cut short."""

import itertools

import torch
from torch.utils.data import DataLoader

import distcore as dc
from distcore.testing.checks.checkpoints import shared_folder


def check_persistent_workers_resume_in_any_pass(case):
    rt = case.rt

    def start(kind):
        torch.manual_seed(0)
        loader = kind(range(8), 2, shuffle=True, num_workers=1, persistent_workers=True)
        return {"input": rt.shard_batches(loader), "random": dc.checkpoint.GlobalGenerators()}

    def examples(*passes):
        return [rt.gather(batch).tolist() for batches in passes for batch in batches]

    class Subclass(DataLoader):
        """Its own `__iter__` makes every rank read whole batches."""

        def __iter__(self):
            return super().__iter__()

    for kind in DataLoader, Subclass:
        first, expected = start(kind), {}
        with shared_folder(case) as path:
            for name in "first", "second":
                next(batches := iter(first["input"]))
                dc.checkpoint.save(rt, path / name, first)
                expected[name] = examples(batches)
            dc.checkpoint.save(rt, path / "between", first)
            expected["between"] = examples(first["input"])
            for name, wanted in expected.items():
                for state in start(kind), first:
                    resumed = dc.checkpoint.load(rt, path / name, state)["input"]
                    case.expect(examples(resumed) == wanted, f"{kind.__name__}, {name}")


def check_epochs_of_a_fixed_length_resume_with_a_new_pass(case):
    rt = case.rt

    def start(has_generator):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if has_generator else None
        loader = DataLoader(range(20), 2, shuffle=True, generator=generator)
        return {"input": rt.shard_batches(loader), "random": dc.checkpoint.GlobalGenerators()}

    def epoch(state):
        return [rt.gather(batch).tolist() for batch in itertools.islice(state["input"], 2)]

    for has_generator in False, True:
        with shared_folder(case) as path:
            state, expected = start(has_generator), []
            for number in range(3):
                expected.append(epoch(state))
                dc.checkpoint.save(rt, path / str(number), state)
            case.equal(epoch(dc.checkpoint.load(rt, path / "1", start(has_generator))), expected[2])
            epoch(state := dc.checkpoint.load(rt, path / "0", start(has_generator))), epoch(state)
            with case.raises(dc.CheckpointError, "end_pass"):
                epoch(state)
            (state := dc.checkpoint.load(rt, path / "0", start(has_generator)))["input"].end_pass()
            case.equal([epoch(state), epoch(state)], expected[1:])
