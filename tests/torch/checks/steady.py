"""Steady training without shared memory, in which ranks launch predicted calls without comparing them."""

import contextlib
import copy
import itertools
from unittest import mock

import control_traffic as traffic
import torch
from gpu_stand_ins import backward_elsewhere, side_streams
from planned import gradients_of
from replicas import mlp, small_buckets
from torch import nn

import distcore as dc
from distcore_torch.collectives import TorchEngine

WIDTH, WARM = 192, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.unused = (
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return x + self.norm(self.down(self.up(x).tanh()))


class Net(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.skipped, self.after_block, self.is_noisy = None, None, False

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = x if index == self.skipped else block(x)
            if self.after_block:
                self.after_block(self, index)
        return -x if self.is_noisy and torch.rand(()) > 1 else x


class Training:
    """A distributed model, and one that trains on the same batches in one process."""

    def __init__(self, rt, plan, depth=3, backward=torch.Tensor.backward):
        torch.manual_seed(0)
        self.rt, self.backward, self.alone = rt, backward, Net(depth)
        self.model = rt.distribute(copy.deepcopy(self.alone), plan)
        self.optimizers = {m: torch.optim.SGD(m.parameters(), 0.05, 0.9) for m in (self.model, self.alone)}
        self._batches = torch.Generator().manual_seed(1)

    def update(self, model, x, y, weights, scale=1.0):
        self.optimizers[model].zero_grad()
        loss = (scale * (model(x) - y).square().mean(1) * weights.abs()).sum() / weights.abs().sum()
        self.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        self.optimizers[model].step()
        return loss.item()

    def batch(self):
        return [torch.randn(shape, generator=self._batches) for shape in ((12, WIDTH), (12, WIDTH), (12,))]

    def run(self, steps=WARM):
        for _ in range(steps):
            batch = self.batch()
            self.update(self.model, *self.rt.shard_batch(tuple(batch)))
            self.update(self.alone, *batch)
        return self

    def compare(self, case, note=""):
        case.close(
            self.rt.gather(self.model.state_dict()), self.rt.gather(self.alone.state_dict()), note, atol=2e-5
        )


@contextlib.contextmanager
def fresh(case):
    """Yield a runtime that has no other models."""
    with dc.init("torch", timeout=120) as rt:
        yield rt
        case.rt.barrier()


def check_a_step_keeps_the_budget_of_control_exchanges(case):
    for name, plan in traffic.PLANS.items():
        with fresh(case) as rt, small_buckets():
            for depth in traffic.DEPTHS:
                training = Training(rt, plan, depth)
                step = lambda *batch, training=training: training.update(training.model, *batch)  # noqa: E731
                traffic.expect_budget(case, traffic.last_step(rt, case.rng, step, WIDTH), f"{name}, {depth}")


def check_steps_as_on_a_gpu_equal_one_device(case):
    def shrink_next(model, index):
        if index == 0:
            with torch.no_grad():
                next(model.blocks[1].parameters()).mul_(0.9)

    for name, plan in traffic.PLANS.items():
        with side_streams(), fresh(case) as rt, small_buckets():
            training = Training(rt, plan, backward=backward_elsewhere).run()
            # Each change makes the prediction, the schedule or a prefetched block wrong.
            for change in {"skipped": 1}, {"skipped": None}, {"after_block": shrink_next}:
                for model in training.model, training.alone:
                    vars(model).update(change)
                training.run(2).compare(case, f"{name}, {change}")
            case.expect(all(block.unused.weight.grad is None for block in training.model.blocks), name)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(3))
        self.shift = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, uses):
        """`uses` names the layer that each row gets the shift after. No row may have it, which skips it."""
        for index, norm in enumerate(self.norms):
            x = norm(x).tanh()
            if (chosen := uses == index).any():
                x = x + chosen[:, None] * self.shift
        return x


def check_ranks_that_use_different_parameters_launch_in_one_order(case):
    def noting(engine, name, tensor, *args):
        launches.append([name, tensor.numel(), str(tensor.dtype)])
        run(engine, name, tensor, *args)

    run, launches, alone = TorchEngine._run, [], Shifted()
    usual, never = (2, 2, 2), (-1, -1, -1)
    with side_streams(), fresh(case) as rt, small_buckets(), mock.patch.object(TorchEngine, "_run", noting):
        model = rt.distribute(copy.deepcopy(alone))
        for step, uses in enumerate([(0, 1, 2), (2, -1, 2), never, (0, 0, 0), (2, 0, -1)]):
            for each in usual, usual, uses:
                x = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(step))
                each = torch.tensor(each).repeat_interleave(4)
                if step < 4:  # The last passes add to the gradients that are there.
                    model.zero_grad(), alone.zero_grad()
                alone(x, each).square().mean().backward()
                model(x.chunk(3)[rt.rank], each.chunk(3)[rt.rank]).square().mean().backward()
            case.close(gradients_of(model), gradients_of(alone), f"{uses}", atol=1e-6)
    case.expect(case.rt.backend.job.exchange(launches) == 3 * [launches], "the orders differ")


def check_one_rank_may_read_a_weight_while_the_next_block_is_prefetched(case):
    with side_streams(), fresh(case) as rt:
        training = Training(rt, traffic.PLANS["fsdp"]).run(3)
        norms = []
        if rt.rank == 0:
            training.model.blocks[0].up.register_forward_hook(
                lambda layer, *_: norms.append(layer.weight.data.norm())
            )
        training.run(2).compare(case)
        case.expect(len(norms) == 2 * (rt.rank == 0))


def check_training_goes_on_after_one_rank_has_failed_in_a_steady_step(case):
    def explode(gradient):
        raise KeyError("in the middle")

    with fresh(case) as rt, small_buckets():
        model = rt.distribute(mlp())
        batch = rt.shard_batch(torch.arange(24.0).view(6, 4))
        for step in range(6):
            model.zero_grad()
            loss = model(batch).square().mean()
            if step == 4:
                failure = (
                    (KeyError, "middle") if rt.rank == 1 else (dc.CommunicationError, "failed on rank 1")
                )
                node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
                hook = node.register_prehook(explode if rt.rank == 1 else lambda gradient: None)
                with case.raises(*failure):
                    loss.backward()
                hook.remove()
                continue
            loss.backward()
        alone = mlp()
        alone.load_state_dict(model.state_dict())
        alone(torch.arange(24.0).view(6, 4)).square().mean().backward()
        case.close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()], atol=1e-6)


def check_a_number_that_differs_in_a_steady_step_stops_the_optimizer(case):
    backwards = torch.Tensor.backward, backward_elsewhere
    for (name, plan), backward in zip(traffic.PLANS.items(), itertools.cycle(backwards[::-1]), strict=False):
        with fresh(case) as rt:
            training = Training(rt, plan, 1, backward).run()
            before = copy.deepcopy(rt.gather(dict(training.model.named_parameters())))
            with case.raises(dc.ArgumentError, "differs between the ranks"):
                training.update(training.model, *rt.shard_batch(tuple(training.batch())), scale=1.0 + rt.rank)
            case.equal(rt.gather(dict(training.model.named_parameters())), before, name)


def check_a_late_draw_on_one_rank_is_harmless_or_refused(case):
    with fresh(case) as rt:
        training = Training(rt, None, 1).run()

        def step():
            batch = rt.shard_batch(tuple(training.batch()))
            torch.rand(3 * (rt.rank == 0))
            training.update(training.model, *batch)

        step()
        training.model.is_noisy = True
        with case.raises(dc.ArgumentError, "Only some ranks drew"):
            step()
