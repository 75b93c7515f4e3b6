"""A distributed model beside a plain PyTorch one that does the work of every rank."""

import copy
from unittest import mock

import torch
from torch import nn

from distcore_torch.parallel.data import schedules


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def rows(rank, step=0, shape=(5, 4)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(100 * step + rank))


def plain_loss(model, rank, step=0):
    return model(rows(rank, step)).square().mean()


def small_buckets(size=100):
    """Return a scope in which even a tiny model sends several buckets to the worker."""
    return mock.patch.object(schedules, "BUCKET_BYTES", size)


def dense(gradient):
    return gradient if gradient is None else gradient.to_dense()


class Pair:
    def __init__(self, case, build=mlp, **options):
        self.case, self.rt = case, case.rt
        torch.manual_seed(0)
        self.alone = build()
        self.model = self.rt.distribute(copy.deepcopy(self.alone), **options)

    def backward(self, loss=plain_loss, *args):
        loss(self.model, self.rt.rank, *args).backward()
        self.backward_alone(loss, *args)

    def backward_alone(self, loss=plain_loss, *args):
        size = self.rt.world_size
        (sum(loss(self.alone, rank, *args) for rank in range(size)) / size).backward()

    def clear(self):
        self.model.zero_grad()
        self.alone.zero_grad()

    def compare(self, note="", rtol=1e-5, atol=1e-6):
        """Expect the gradients of one process, and the same bits on all ranks."""
        for (name, mine), wanted in zip(self.model.named_parameters(), self.alone.parameters(), strict=True):
            self.case.expect((mine.grad is None) == (wanted.grad is None), f"{note} {name}: None or not")
            got = dense(torch.zeros_like(mine) if mine.grad is None else mine.grad)
            expected = dense(torch.zeros_like(mine) if wanted.grad is None else wanted.grad)
            if got.is_complex():
                got, expected = torch.view_as_real(got), torch.view_as_real(expected)
            self.case.close(got, expected, f"{note} {name}", rtol=rtol, atol=atol)
            self.case.equal(got, self.rt.broadcast(got), f"{note} {name} across ranks")

    def check(self, loss=plain_loss, **tolerances):
        """Compare a backward, with a single bucket and with many. Each launches those of the one before."""
        for size in (schedules.BUCKET_BYTES, 100, 1, 1):
            self.clear()
            with small_buckets(size):
                self.backward(loss)
            self.compare(f"buckets of {size}:", **tolerances)
