"""Gradients, randomness and input under plans."""

import itertools
from unittest import mock

import numpy as np
import torch
from planned import DEVICE, FSDP, IN, OUT, WIDE_RULES, hybrid, normal, seeded, squares, tensor, wide
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import distcore as dc
from distcore_torch.parallel.fsdp import exchange


def gradients(model):
    return {name: None if p.grad is None else p.grad.to_dense() for name, p in model.named_parameters()}


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.unused = (nn.Embedding(41, 32, sparse=True) for _ in range(2))
        self.always, self.sometimes, self.never = (nn.Linear(32, 36) for _ in range(3))

    def forward(self, tokens):
        x = self.table(tokens)
        rare = tokens[:, :1, None] == 7
        return self.always(x) + (rare * self.sometimes(x) if rare.any() else 0)


def check_missing_and_sparse_gradients(case):
    rt, tokens = case.rt, torch.tensor([[7, 1, 1], [1, 2, 40], [3, 3, 3], [0, 1, 2]])
    alone = seeded(Branches)()
    squares(alone, tokens).mean().backward()
    plans = FSDP, hybrid({"table": IN, "always": OUT, "sometimes": OUT})
    for plan, limit in itertools.product(plans, (0, exchange.UNPACKED_BYTES)):
        with mock.patch.object(exchange, "UNPACKED_BYTES", limit):
            model = rt.distribute(seeded(Branches)(), plan)
        rt.mean(squares(model, rt.shard_batch(tokens))).backward()
        case.expect(
            [p.grad is None for p in model.parameters()] == [p.grad is None for p in alone.parameters()]
        )
        case.close(
            [p.grad for p in model.parameters()], list(gradients(alone).values()), str(plan), atol=1e-6
        )


def check_accumulation_and_clipping(case):
    rt, (first, second, _) = case.rt, normal(4, 32)
    alone = seeded(wide)()
    squares(alone, torch.cat([first, second])).mean().backward()
    norm = nn.utils.clip_grad_norm_(alone.parameters(), 0.1)

    def loss(model, rows):
        return rt.mean(squares(model, rt.shard_batch(rows)))

    for plan in (tensor(WIDE_RULES), hybrid(WIDE_RULES)):
        model = rt.distribute(seeded(wide)(), plan)
        with rt.no_sync():
            (loss(model, first) / 2).backward()
        (loss(model, second) / 2).backward()
        case.close(rt.global_norm(model), norm)
        case.close(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item(), norm)
        case.close([p.grad for p in model.parameters()], list(gradients(alone).values()), str(plan))
        rt.accumulate(loss, model, [first, second])
        case.close(rt.clip_by_global_norm(model, 0.1)[1], norm)
        case.close([p.grad for p in model.parameters()], list(gradients(alone).values()), str(plan))


def check_a_penalty_on_the_parameters(case):
    rt, rows = case.rt, normal(4, 32)[0]
    alone, model = seeded(wide)(), rt.distribute(seeded(wide)(), FSDP)
    expected = squares(alone, rows).mean() + sum(p.square().mean() for p in alone.parameters())
    penalty = sum(p.full_tensor().square().mean() for p in model.parameters())
    loss = rt.mean(squares(model, rt.shard_batch(rows))) + penalty
    expected.backward()
    loss.backward()
    case.close(
        (loss, [p.grad for p in model.parameters()]), (expected, [*gradients(alone).values()]), atol=1e-6
    )


def check_compression_reaches_the_reduce_scatter(case):
    rt, rows, found = case.rt, normal(4, 32)[0], []
    for options in ({"algorithm": "native"}, {"compression": "bf16"}):
        model = rt.distribute(seeded(wide)(), FSDP, **options)
        rt.mean(squares(model, rt.shard_batch(rows))).backward()
        found.append(torch.from_numpy(rt.gather(model[0].weight.grad)))
    exact, compressed = found
    case.close(compressed, exact, rtol=0, atol=0.02 * float(exact.abs().max()))
    case.expect(compressed.equal(compressed.bfloat16().float()) and not compressed.equal(exact))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.drop = nn.Linear(1, 256), nn.Dropout()

    def forward(self, x):
        return checkpoint(lambda x: self.drop(self.up(x)), x, use_reentrant=False)


def check_dropout_differs_along_the_batch_and_agrees_between_copies(case):
    rt = case.rt
    for plan, copies in ((dc.Plan(), 1), (hybrid({"up": OUT}), 2)):
        model = rt.distribute(seeded(Noisy, rt.rank)(), plan)
        for seed in (rt.rank, 0):
            torch.manual_seed(seed)
            output, again = (model(torch.ones(1, 1, device=DEVICE)) for _ in range(2))
            masks = rt.all_gather(output.detach() != 0)
            case.expect(len(masks.unique(dim=0)) == 4 // copies and masks[0].equal(masks[copies - 1]))
            case.expect(not output.equal(again) and not masks[0, :128].equal(masks[0, 128:]))
        case.expect(len(rt.all_gather(torch.rand(1)).unique()) == 1, "the program's own stream")
        output.sum().backward()
        case.close(model.up.bias.grad, 2 * masks.float().mean(0), "the recomputed mask")


class Squares:
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 13

    def __getitem__(self, index):
        self.loaded.append(index)
        return np.float32(index**2)


def check_a_data_loader_loads_only_this_ranks_rows(case):
    rt, dataset = case.rt, Squares()
    rt.distribute(nn.Linear(1, 1), dc.Plan({"model": 2, "data": 2}))
    torch.manual_seed(0)
    wanted = [batch for _ in range(2) for batch in DataLoader(Squares(), 8, shuffle=True)]
    torch.manual_seed(rt.rank)
    feed = rt.shard_batches(DataLoader(dataset, 8, shuffle=True), remainder="pad")
    case.equal([*feed, *feed], [rt.shard_batch(batch, remainder="pad") for batch in wanted])
    case.expect(len(feed) == 2 and len(dataset.loaded) == 2 * (4 + 3))
    dropping = rt.shard_batches(DataLoader(dataset, 6), remainder="drop")
    case.expect(len(dropping) == len(list(dropping)) == 2)
    with case.raises(dc.ArgumentError, "5 rows do not divide"):
        list(rt.shard_batches(DataLoader(dataset, 8)))
