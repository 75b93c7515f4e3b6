"""Models that mix rows, keep them or differentiate twice, against one device under every kind of plan."""

import argparse
import copy
import dataclasses
import os
import types

import torch
from one_device import gathers, randint, randn, same_training
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import distcore as dc
from distcore_torch.rows import row_wise

BATCHES = [(randn(12, 32, seed=step), randint(4, 12, seed=step)) for step in range(3)]
SAW = []
RULES = {"*.up": {"out": "model"}, "*.down": {"in": "model"}}


def plans(rt):
    hybrid = [dc.Plan({"data": 2, "model": 2}, RULES, fsdp="data")] if rt.world_size == 4 else []
    return [None, dc.Plan(fsdp="data"), dc.Plan({"model": -1}, RULES), *hybrid]


class Block(nn.Module):
    """`change` takes the block and its wide activation."""

    def __init__(self, change):
        super().__init__()
        self.up, self.down, self.change = nn.Linear(32, 48), nn.Linear(48, 32), change
        self.register_buffer("centre", torch.zeros(48))

    def forward(self, x):
        SAW.append(type(x))
        self.saw = type(x)
        return x + self.down(self.change(self, self.up(x).tanh()))


def network(change=lambda block, h: h):
    torch.manual_seed(0)
    return nn.Sequential(Block(change), Block(change), nn.Linear(32, 4))


def entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def under_all_plans(case, build, loss_of, note):
    for plan in plans(case.rt):
        same_training(case, build(), loss_of, BATCHES, plan, note)


def centred(block, h):
    block.centre.lerp_(h.detach().mean(0), 0.5)
    return h - block.centre


def time_major(block, h):
    steps = h.view(h.shape[0], 6, 8).transpose(0, 1).flatten(0, 1)
    return steps.sin().view(6, h.shape[0], 8).transpose(0, 1).reshape(h.shape[0], -1)


def routed(block, h):
    chosen, result = h[:, :3].argmax(1), torch.zeros_like(h)
    for expert in range(3):
        (rows,) = torch.where(chosen == expert)
        result.index_add_(0, rows, h[rows[:4]].sum(0) + h[rows] * expert)
    return result


CHANGES = {
    "statistics": lambda block, h: (h - h.mean(0)) / h.std(),
    "len": lambda block, h: h / len(h),
    "size": lambda block, h: h * (1.0 / h.size(0)),
    "root of the size": lambda block, h: h * h.shape[0] ** -0.5,
    "numbered rows": lambda block, h: h * torch.arange(h.shape[0])[:, None] / 12,
    "fixed size": lambda block, h: h.view(12, -1),
    "pairs": lambda block, h: h.view(h.shape[0] // 2, 2, -1).flip(1).flatten(0, 1),
    "neighbours": lambda block, h: h + h.roll(1, 0),
    "attention between rows": lambda block, h: (h @ h.T).softmax(1) @ h,
    "buffer": centred,
    "time major": time_major,
    "experts": routed,
    "branch on values": lambda block, h: h * 2 if (h[:, 0] > 0.9).any() else h,
}


def check_blocks_that_mix_rows(case):
    for name, change in CHANGES.items():
        under_all_plans(case, lambda change=change: network(change), entropy, name)


def check_row_wise_blocks_get_ordinary_tensors(case):
    def numbered(block, h):
        return h * h[torch.arange(h.shape[0]), h.argmax(1)][:, None] + torch.ones(h.shape[0], 1)

    for change in (time_major, numbered):
        for plan in plans(case.rt):
            with gathers() as gathered:
                same_training(case, network(change), entropy, BATCHES, plan)
            case.expect(SAW[-2:] == [torch.Tensor] * 2, f"{plan}: {SAW[-2:]}")
            case.expect(not gathered, f"{plan}: {gathered}")


SETTINGS, MIXING = argparse.Namespace(mixing=False), False


def check_a_block_that_starts_to_mix_rows_later(case):
    def switch(name, model, value):
        model[1].mixing = SETTINGS.mixing = False
        globals()["MIXING"] = False
        if name == "attribute":
            model[1].mixing = value
        elif name == "settings":
            SETTINGS.mixing = value
        else:
            globals()["MIXING"] = value

    def change(block, h):
        return h - h.mean(0) if getattr(block, "mixing", False) or SETTINGS.mixing or MIXING else h

    for name in ("attribute", "settings", "global"):

        def loss_of(model, batch, name=name):
            switch(name, model, batch[2].item() == 2)
            return entropy(model, batch)

        batches = [(*batch, torch.tensor(step)) for step, batch in enumerate(BATCHES)]
        same_training(case, network(change), loss_of, batches, note=name)
    globals()["MIXING"] = False

    def counting(block, h):
        block.calls = getattr(block, "calls", 0) + 1
        return h - h.mean(0) if block.calls == 6 else h

    same_training(case, network(counting), entropy, BATCHES * 3, note="counter")

    def when_long(model, batch):
        return model(batch[0][:, None].expand(-1, int(batch[2]), -1)).square().mean()

    batches = [(*BATCHES[0], torch.tensor(length)) for length in (2, 4, 3, 5)]
    same_training(case, network(lambda b, h: h - h.mean(0) if h.shape[1] > 4 else h), when_long, batches)


def check_a_switch_is_noticed_wherever_it_lies(case):
    class Flags:
        on = False

        def get(self):
            return deep.a.b.c["d"][0].on

    def nest():
        inner = types.SimpleNamespace(on=False)
        return types.SimpleNamespace(a=argparse.Namespace(b=types.SimpleNamespace(c={"d": [inner]})))

    deep, getter = nest(), Flags().get
    conditions = {
        "attribute": lambda block: block.config.a.b.c["d"][0].on,
        "class": lambda block: Flags.on,
        "method": lambda block: getter(),
        "environment": lambda block: os.environ["MIXES_ROWS"] == "2",
        "history": lambda block: block.seen.append(1) or len(block.seen) > 2,
    }
    for name, condition in conditions.items():

        def loss_of(model, batch):
            for each in (deep, model[0].config, model[1].config):
                each.a.b.c["d"][0].on = Flags.on = batch[2].item() == 2
            os.environ["MIXES_ROWS"] = str(batch[2].item())
            return entropy(model, batch)

        model = network(lambda block, h, condition=condition: h - h.mean(0) if condition(block) else h)
        for block in model[:2]:
            block.config, block.seen = nest(), []
        batches = [(*batch, torch.tensor(step)) for step, batch in enumerate(BATCHES)]
        same_training(case, model, loss_of, batches, note=name)

    class Configured(nn.Linear):
        def forward(self, x, config):
            return super().forward(x - x.mean(0) if config.a.b.c["d"][0].on else x)

    def with_argument(model, batch):
        deep.a.b.c["d"][0].on = batch[2].item() == 2
        return model(batch[0], deep).square().mean()

    same_training(case, Configured(32, 4), with_argument, batches, note="argument")


def check_a_model_may_get_a_tensor_that_all_ranks_have(case):
    rt = case.rt
    for plan in plans(rt)[:2]:
        tower = nn.Sequential(nn.Linear(32, 48), nn.BatchNorm1d(48), nn.Linear(48, 32))
        same_training(case, tower, lambda m, b: (m(randn(5, 32)) @ b[0].T).tanh().mean(), BATCHES, plan)
    tower = rt.distribute(nn.Sequential(nn.Linear(32, 48), nn.Dropout(), nn.Linear(48, 32)))
    x = rt.shard_batch(torch.ones(12, 32))
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            results = rt.all_gather(tower(torch.ones(1, 32)).detach())
        case.expect(len(results.unique(dim=0)) == 1, "the ranks drop the same units")
    masks = rt.all_gather(tower[1](rt.local(x) + rt.rank) == 0)
    case.expect(len(masks.unique(dim=0)) == 12, "each rank's own rows still get draws of their own")


def check_scripts_transforms_and_old_constructors(case):
    gate = torch.jit.CompilationUnit("def gate(h):\n    return h * torch.sigmoid(h - h.mean(0))\n").gate
    same_training(case, network(lambda block, h: gate(h)), entropy, BATCHES, note="script")
    same_training(case, network(lambda block, h: h + torch.FloatTensor(h.size()).fill_(1)), entropy, BATCHES)
    alone = nn.Sequential(nn.Linear(32, 4))
    traced = case.rt.distribute(torch.jit.trace(copy.deepcopy(alone), BATCHES[0][0]))
    entropy(alone, BATCHES[0]).backward()
    entropy(traced, case.rt.shard_batch(BATCHES[0])).backward()
    case.close(*([p.grad for p in model.parameters()] for model in (traced, alone)), atol=1e-6)
    layer = case.rt.distribute(nn.Linear(32, 4))
    with torch.no_grad():
        case.close(torch.vmap(layer)(BATCHES[0][0]), layer(BATCHES[0][0]), atol=1e-6)


def check_losses_and_activations_kept_on_a_block(case):
    def keep(block, h):
        block.penalty, block.seen = h.square().mean(0).sqrt().sum(), h
        return h

    def keep_rows(block, h):
        block.penalty, block.seen = 0, h * 2
        return h

    def loss_of(model, batch):
        return entropy(model, batch) + sum(b.penalty + b.seen.amax(0).sum() for b in model[:2])

    for change in (keep, keep_rows):
        under_all_plans(case, lambda change=change: network(change), loss_of, change.__name__)


def check_hooks_see_whole_batches(case):
    def loss_of(model, batch):
        features, hooks = [], []
        if batch[2].item():  # Only after the blocks have run on ordinary tensors
            hooks = [
                model[0].down.register_forward_hook(lambda module, x, y: features.append(y)),
                model[1].down.register_full_backward_hook(lambda module, g, _: (g[0] / g[0].norm(),)),
            ]
        scores = model(batch[0])
        scores.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02) - gradient.mean(0))
        for hook in hooks:
            hook.remove()
        return F.cross_entropy(scores, batch[1]) + sum(feature.var(0).sum() for feature in features)

    batches = [(*BATCHES[0], torch.tensor(step // 2)) for step in range(4)]
    for plan in plans(case.rt):
        same_training(case, network(), loss_of, batches, plan)


def check_gradient_penalties_and_gradients_of_inputs(case):
    def penalised(model, batch):
        x = batch[0].requires_grad_()
        scores = model(x)
        (slope,) = torch.autograd.grad(scores, x, torch.ones_like(scores), create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean() + F.cross_entropy(scores, batch[1])

    def adversarial(model, batch):
        x, shift = batch[0].clone().requires_grad_(), torch.zeros(32, requires_grad=True)
        hidden = model[0](x + shift)
        hidden.retain_grad()
        F.cross_entropy(model[2](model[1](hidden)), batch[1]).backward()
        return entropy(model, (x.detach() + 10 * (x.grad + shift.grad + hidden.grad), batch[1]))

    def flat_minimum(model, batch):
        loss = entropy(model, batch)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(gradient.square().sum() for gradient in gradients)

    for loss_of in (penalised, adversarial, flat_minimum):
        under_all_plans(case, network, loss_of, loss_of.__name__)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, _ = ctx.saved_tensors
        return -gradient.clamp(-1e-3, 1e-3) * len(x), (gradient * x).sum(0)


def check_custom_functions_and_checkpoints(case):
    under_all_plans(case, lambda: network(lambda b, h: Reversed.apply(h, b.up.bias * 1)), entropy, "custom")
    for reentrant in (False, True):

        def loss_of(model, batch, reentrant=reentrant):
            x = batch[0].requires_grad_()
            for block in model:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return F.cross_entropy(x, batch[1], reduction="sum")

        for change in (time_major, CHANGES["statistics"]):
            under_all_plans(case, lambda change=change: network(change), loss_of, f"reentrant={reentrant}")


def check_batch_norm_leaves_padding_out(case):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Linear(48, 4))

    rt = case.rt
    for plan in plans(rt)[:2]:
        alone, model = build(), rt.distribute(build(), plan)
        for rows in (12, 12, 7, 5):
            x = randn(rows, 32, seed=rows)
            alone(x).square().mean().backward()
            padded, mask = rt.shard_batch(x, remainder="pad")
            rt.mean(model(padded).square(), mask).backward()
        case.close(model.state_dict(), alone.state_dict(), str(plan), atol=1e-5)
        case.close(model[0].weight.grad, alone[0].weight.grad, str(plan), atol=1e-5)


def check_two_models_under_different_plans(case):
    rt, (x, labels) = case.rt, BATCHES[0]

    def loss_of(student, teacher, x, labels):
        first, second = student(x), teacher(x)
        return F.mse_loss(first, second * first.mean()) + F.cross_entropy(second, labels)

    alone = network(), network(CHANGES["statistics"])
    loss_of(*alone, x, labels).backward()
    for first in plans(rt):
        for second in plans(rt):
            models = rt.distribute(network(), first), rt.distribute(network(CHANGES["statistics"]), second)
            loss_of(*models, *rt.shard_batch((x, labels))).backward()
            got, wanted = ([p.grad for m in pair for p in m.parameters()] for pair in (models, alone))
            case.close(got, wanted, f"{first} and {second}", rtol=1e-4, atol=1e-5)


def check_slices_of_a_batch_are_shared_out_again(case):
    def loss_of(model, batch):
        return sum(entropy(model, pair) for pair in zip(batch[0].split(5), batch[1].split(5), strict=True))

    under_all_plans(case, network, loss_of, "slices")


def check_batches_inside_objects(case):
    @dataclasses.dataclass
    class Work:
        x: torch.Tensor
        notes: dict

    class Noting(nn.Linear):
        def forward(self, work):
            work.notes["features"] = super().forward(work.x)
            return Work(work.notes["features"].tanh(), work.notes)

    def loss_of(model, batch):
        work = Work(batch[0], {})
        return model(work).x.std(0).sum() + work.notes["features"].amax(0).sum()

    same_training(case, nn.Sequential(Noting(32, 32), Noting(32, 32)), loss_of, BATCHES)


def check_parameters_that_were_not_distributed(case):
    rt, (x, labels) = case.rt, BATCHES[0]
    alone, other = network(), network()
    rt.distribute(other[0])
    entropy(alone, (x, labels)).backward()
    entropy(other, rt.shard_batch((x, labels))).backward()
    case.close([p.grad for p in other.parameters()], [p.grad for p in alone.parameters()], atol=1e-6)
    torch.manual_seed(rt.rank)
    head = nn.Linear(32, 4)
    with case.raises(dc.ArgumentError, "not distributed and differs"):
        head(rt.shard_batch(x))


def check_a_module_declared_row_wise(case):
    def by_size(block, h):
        order = h[:, 0].argsort()
        return h[order].cos()[order.argsort()]

    model = network(by_size)
    row_wise(model[0]), row_wise(model[1])
    with gathers() as gathered:
        same_training(case, model, entropy, BATCHES[:1])
    case.expect(SAW[-2:] == [torch.Tensor] * 2 and not gathered, str(gathered))
    loss = case.rt.distribute(
        row_wise(nn.Sequential(nn.Linear(32, 1), nn.Flatten(0), nn.Unflatten(0, (1, -1))))
    )
    with case.raises(dc.ArgumentError, "declared row-wise"):
        loss(case.rt.shard_batch(BATCHES[0][0]))
