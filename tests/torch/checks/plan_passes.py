"""Loops under fsdp that do more than one forward and one backward pass a step."""

import weakref
from unittest import mock

import torch
from planned import FSDP, normal, seeded, squares
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import distcore as dc
from distcore_torch.parallel.fsdp import exchange

KEEPING = dc.Plan(fsdp="data", reshard_after_forward=False)


def _fail(*_):
    raise MemoryError


class Block(nn.Module):
    fails = None

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 36), nn.Linear(36, 32)

    def forward(self, x):
        hidden = self.first(x).tanh()
        if self.fails == "forward":
            _fail()
        if self.fails == "backward":
            hidden.register_hook(_fail)
        return x + self.second(hidden)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(32, 32), nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, order=(0, 1, 2), recompute=False):
        x = self.stem(x)
        for block in (self.blocks[index] for index in order):
            x = checkpoint(block, x, use_reentrant=True) if recompute else block(x)
        return x


def agrees(case, passes):
    """Take steps on one device and under fsdp, packed and not. `passes(model, rows)` makes the gradients."""

    def train(model, own_rows):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for rows in normal(4, 32):
            model.zero_grad()
            passes(model, own_rows(rows))
            optimizer.step()
        return list(model.parameters())

    expected = train(seeded(Stack)(), lambda rows: rows)
    for plan, limit in (FSDP, 0), (KEEPING, exchange.UNPACKED_BYTES):
        with mock.patch.object(exchange, "UNPACKED_BYTES", limit):
            model = case.rt.distribute(seeded(Stack)(), plan)
        found = train(model, case.rt.shard_batch)
        case.expect(all(isinstance(parameter, DTensor) for parameter in found), "left gathered")
        case.close(found, expected, f"{plan}, unpacked from {limit}", atol=1e-6)


def check_a_reentrant_checkpoint_of_a_block_that_runs_twice(case):
    def two_calls(model, rows):
        (model(rows, recompute=True) - model(-rows, recompute=True)).square().mean().backward()

    agrees(case, two_calls)
    agrees(case, lambda model, rows: model(rows, (0, 1, 2, 1), recompute=True).square().mean().backward())


def check_kept_weights_are_gathered_once_a_step(case):
    gather, counts, parts = exchange.Exchange.gather, [], []

    def noting(self, members):
        counts[-1] += 1
        found = gather(self, members)
        parts.extend(weakref.ref(part.untyped_storage()) for part in found)
        return found

    def one_pass(model, rows):
        counts.append(0)
        loss = squares(model, rows).mean()
        loss.backward()
        case.expect(not any(part() is not None for part in parts), "weights are whole after backward")

    def recomputed_and_repeated(model, rows):
        loss = checkpoint(model, rows, (0, 1, 2, 1), use_reentrant=False).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()

    with mock.patch.object(exchange.Exchange, "gather", noting):
        agrees(case, one_pass)
    case.expect(counts == [0] * 3 + [8] * 3 + [4] * 3, f"gathers of four units in each step: {counts}")
    agrees(case, recomputed_and_repeated)


def check_training_goes_on_after_a_failed_backward_pass(case):
    def passes(model, rows):
        squares(model, -rows).mean().backward()
        with mock.patch.object(model.blocks[1], "fails", "backward"), case.raises(MemoryError):
            squares(model, rows).mean().backward()
        model.zero_grad()
        squares(model, rows).mean().backward()

    agrees(case, passes)


def check_a_step_after_a_failed_forward_pass(case):
    def passes(model, rows):
        squares(model, rows).mean().backward()
        with mock.patch.object(model.blocks[1], "fails", "forward"), case.raises(MemoryError):
            model(rows)

    agrees(case, passes)


def check_a_step_after_a_hook_has_failed(case):
    def passes(model, rows):
        squares(model, rows).mean().backward()
        for module in model, model.blocks[1]:
            with module.register_forward_pre_hook(_fail), case.raises(MemoryError):
                model(rows)

    agrees(case, passes)


def check_training_goes_on_after_a_failed_recomputation(case):
    def passes(model, rows):
        squares(model, -rows).mean().backward()
        output = checkpoint(model, rows.clone().requires_grad_(), use_reentrant=True)
        with mock.patch.object(model.blocks[1], "fails", "forward"), case.raises(MemoryError):
            output.square().mean().backward()
        model.zero_grad()
        squares(model, rows).mean().backward()

    agrees(case, passes)


def check_the_first_call_is_in_inference_mode(case):
    def passes(model, rows):
        with torch.inference_mode():
            model(rows)
        squares(model, rows).mean().backward()

    agrees(case, passes)
