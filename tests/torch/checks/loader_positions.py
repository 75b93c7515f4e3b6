"""Loaders whose workers outlive a pass draw their seed only once, and must resume all the same."""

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
