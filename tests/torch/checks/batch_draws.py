"""Draws for rows differ between ranks, and those for the step agree however the ranks were seeded."""

import random

import numpy as np
import torch
from batch_models import BATCHES, network, plans
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

ZEROS = torch.zeros(12, 32)


def seed_by_rank(rt):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(rt.rank)


def expect_distinct_rows(case, rows, note):
    distinct = len(np.unique(case.rt.gather(rows), axis=0))
    case.expect(distinct == 12, f"{note}: {distinct} distinct rows")


def expect_same_on_all_ranks(case, values, note):
    everyone = case.rt.all_gather(np.asarray(values, np.float64)[None])
    case.expect((everyone == everyone[0]).all(), f"{note}: {everyone}")


DRAWS = {
    "like": torch.randn_like,
    "shape": lambda x: x + torch.rand(x.shape),
    "in place": lambda x: x.new_empty(x.shape[0], 48).uniform_(),
    "dropout": lambda x: F.dropout(x + 1),
    "samples": lambda x: (
        torch.distributions.Categorical(logits=x).sample([9]).T.float().sum(1, True) + torch.rand_like(x)
    ),
    "whole": lambda x: x + torch.randn(len(x), 1) + torch.tensor(np.random.rand(len(x), 1)).float(),
    "own generator": lambda x: torch.bernoulli(x + 0.5, generator=torch.Generator().manual_seed(0)),
}


def check_draws_for_rows_differ(case):
    rt = case.rt
    for plan in plans(rt):
        for name, draw in DRAWS.items():
            model = rt.distribute(network(lambda block, h, draw=draw: draw(0 * h)), plan)
            torch.manual_seed(0)
            x = rt.shard_batch(ZEROS)
            expect_distinct_rows(case, draw(x), f"{name} in the loop")
            outputs = [model(x) for _ in range(3)]
            for output in outputs:
                expect_distinct_rows(case, output, f"{name} under {plan}")
                expect_same_on_all_ranks(case, rt.gather(output), f"copies of {name} under {plan}")
            case.expect(name == "own generator" or not torch.equal(*outputs[1:]), f"{name} repeats")
            expect_same_on_all_ranks(case, torch.rand(2), "afterwards")


class LayerDrop(nn.Sequential):
    def forward(self, x):
        self.drawn = []
        for layer in self:
            self.drawn += [torch.rand(()).item()]
            x = F.dropout(layer(x), 0.1) if self.drawn[-1] > 0.4 else x
        self.drawn += [np.random.rand(), random.random()]
        return x


def check_draws_for_the_step_agree(case):
    rt = case.rt
    for plan in plans(rt):
        model, seen = rt.distribute(LayerDrop(*network()[:2], nn.Linear(32, 32)), plan), set()
        for step in range(4):
            if step == 0:
                seed_by_rank(rt)
            x = rt.shard_batch(BATCHES[0][0])
            mixup = [np.random.beta(1, 1), *torch.randperm(len(x)).tolist()]
            if step == 3:
                seed_by_rank(rt)
            (model(x) * model[2].bias).sum().backward()
            expect_same_on_all_ranks(case, model.drawn + mixup, f"step {step} under {plan}")
            seen.update(model.drawn[:3] if step < 3 else ())
        case.expect(len(seen) == 9, f"the draws repeat: {seen}")


def check_layerdrop_agrees_on_a_ranks_own_rows(case):
    rt = case.rt
    model = rt.distribute(LayerDrop(*network()[:2]), plans(rt)[1])
    seed_by_rank(rt)
    for _ in range(3):
        model(torch.ones(2, 32, requires_grad=True)).sum().backward()
        expect_same_on_all_ranks(case, model.drawn[:2], "own rows")


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.randn_like(x)


def check_a_compiled_model_draws_for_a_ranks_own_rows(case):
    rt = case.rt
    model = rt.distribute(nn.Sequential(Noisy(32, 32)))
    for compiled in (model, lambda x: model(x * 2) * 2):
        compiled = torch.compile(compiled, backend="eager")
        for _ in range(2):
            expect_distinct_rows(
                case, rt.all_gather(compiled(rt.local(rt.shard_batch(BATCHES[0][0] * 1e-30))).detach()), ""
            )


class Recomputing(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.blocks, self.reentrant = network(lambda block, h: F.dropout(h))[:2], reentrant

    def step(self, block, x):
        return block(x) * torch.rand(x.shape[0], 1) * (torch.rand(()) if block is self.blocks[1] else 1)

    def forward(self, x):
        for block in self.blocks:
            if self.reentrant is None:
                x = self.step(block, x)
            else:
                x = checkpoint(self.step, block, x, use_reentrant=self.reentrant)
        return x


def check_a_recomputation_draws_the_same(case):
    rt = case.rt
    for plan in plans(rt):
        gradients = []
        for reentrant in (None, False, True):
            model = rt.distribute(Recomputing(reentrant), plan)
            for x, _ in BATCHES:
                model(rt.shard_batch(x).requires_grad_()).square().mean().backward()
            gradients.append([p.grad for p in model.parameters()])
        case.close(gradients[1:], gradients[:1] * 2, str(plan), atol=1e-6)
