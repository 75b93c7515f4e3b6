"""Plans for four processes, and a comparison with one device."""

import torch
from torch import nn

import distcore as dc

OUT, IN = {"out": "model"}, {"in": "model"}
FSDP = dc.Plan(fsdp="data")


def tensor(rules):
    return dc.Plan({"model": 4}, rules)


def hybrid(rules):
    return dc.Plan({"data": 2, "model": 2}, rules, fsdp="data")


def seeded(build, seed=0):
    def make():
        torch.manual_seed(seed)
        return build()

    return make


def wide():
    """Large enough for fsdp, in sizes that do not divide."""
    return nn.Sequential(nn.Linear(32, 67), nn.Tanh(), nn.Linear(67, 34), nn.Tanh(), nn.Linear(34, 5))


WIDE_RULES = {"0": OUT, "2": IN, "4": OUT}


def normal(*shape):
    return [torch.randn(shape, generator=torch.Generator().manual_seed(step)) for step in range(3)]


def squares(model, batch):
    return (model(batch) - 1).square()


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-3)


def matches(case, plan, build, batches, losses=squares, optimizer=adam):
    outcome = case.rt.compare(plan, seeded(build), optimizer, losses, batches, rtol=2e-4)
    case.expect(outcome and outcome.steps == len(batches), f"{plan}: {outcome}")
