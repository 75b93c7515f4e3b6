"""Plans for four processes, and a comparison with one device."""

import contextlib
import functools

import torch
from torch import nn

import distcore as dc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""Where `distribute` and `shard_batch` put things."""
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


def every_plan(case, rules=WIDE_RULES):
    """Return a plan of each kind that fits the job, the first being data parallel."""
    size = case.rt.world_size
    return [dc.Plan(), FSDP, dc.Plan({"model": size}, rules), *([hybrid(rules)] if size == 4 else [])]


class Alone:
    """Stands in for a runtime on one device."""

    rank = 0
    mean = staticmethod(torch.mean)
    no_sync = contextlib.nullcontext

    def distribute(self, model):
        return model.to(DEVICE)

    def shard_batch(self, rows):
        return rows.to(DEVICE)


class Under:
    """A runtime that distributes under one plan."""

    def __init__(self, rt, plan):
        self.rank, self.mean, self.no_sync = rt.rank, rt.mean, rt.no_sync
        self.shard_batch = rt.shard_batch
        self.distribute = functools.partial(rt.distribute, plan=plan)


def acts_alike(case, program, plans=None, atol=2e-6):
    """Expect `program(rt)` to return the same on one device and under each plan."""
    torch.manual_seed(0)
    expected = program(Alone())
    for plan in plans or every_plan(case):
        torch.manual_seed(0)
        found = program(Under(case.rt, plan))
        case.close(found, expected, f"{program.__name__} under {plan}", rtol=1e-4, atol=atol)


ROWS = normal(12, 32)


def loss_of(rt, model, step=0):
    return rt.mean(squares(model, rt.shard_batch(ROWS[step])))


def train(rt, model, optimizer=None, steps=2):
    """Return the parameters after some steps."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(rt, model, step).backward()
        optimizer.step()
    return [parameter.detach().clone() for parameter in model.parameters()]


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters()]
