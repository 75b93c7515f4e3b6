"""Hooks, side losses and second derivatives, and layers that come after distribute."""

import copy
import weakref

import torch
from planned import DEVICE, FSDP, IN, OUT, ROWS, acts_alike, every_plan, gradients_of, loss_of, train, wide
from torch import nn
from torch.utils.checkpoint import checkpoint

import distcore as dc


def check_hooks_see_one_devices_gradient(case):
    def hooks(rt):
        model, seen = wide(), []
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        removed = model[2].weight.register_hook(torch.zeros_like)
        model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        model = rt.distribute(model)
        removed.remove()
        model[2].weight.register_hook(lambda gradient: gradient * (torch.arange(67, device=DEVICE) % 2))
        model[2].weight.register_hook(lambda gradient: gradient / gradient.norm().item())
        model[4].bias.register_hook(torch.sign)
        with rt.no_sync():
            loss_of(rt, model, 0).backward()
        loss_of(rt, model, 1).backward()
        with model[2].bias.register_hook(torch.abs):
            loss_of(rt, model, 2).backward()
        return seen, [gradient.clone() for gradient in gradients_of(model)], train(rt, model)

    def optimizer_in_backward(rt):
        model = wide()
        optimizers = {p: torch.optim.Adam([p], eps=1e-3) for p in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        model = rt.distribute(model)
        for number in range(3):
            loss_of(rt, model, number).backward()
        case.expect(gradients_of(model) == [None] * 6)
        return list(model.parameters())

    acts_alike(case, hooks)
    acts_alike(case, optimizer_in_backward)


def check_autocast_and_a_gradient_scaler(case):
    def scaled(rt, fused=False):
        model, scales = rt.distribute(wide()), []
        device = model[0].weight.device.type
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, fused=fused)
        scaler = torch.amp.GradScaler(device, 1024.0)
        for step in range(3):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                output = model(rt.shard_batch(ROWS[step]))
                loss = rt.mean((output.float() - 1).square())
            case.expect(output.dtype == torch.float16, f"the output is {output.dtype}")
            scaler.scale(loss).backward()
            if step == 1:  # Under a plan that splits, only one rank has this element.
                model[0].weight.grad[-1, -1] = torch.inf
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        case.expect(scales == [1024, 512, 512], f"the scales are {scales}")
        return list(model.parameters())

    acts_alike(case, scaled, atol=1e-4)
    acts_alike(case, lambda rt: scaled(rt, fused=True), atol=1e-4)


def check_one_rank_may_watch_the_gradients(case):
    def watch(rt):
        model, seen = rt.distribute(wide()), []
        if rt.rank == 0:
            model[0].weight.register_hook(lambda gradient: seen.append(gradient.norm().item()))
        for step in range(2):
            loss_of(rt, model, step).backward()
        return gradients_of(model), case.rt.broadcast(torch.tensor(seen or [0.0, 0.0]), 0)

    acts_alike(case, watch, [dc.Plan()])


class Probed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.probe = nn.Linear(32, 1025), nn.Linear(1025, 32), nn.Linear(32, 37)
        self.gain = nn.Parameter(torch.rand(1025))

    def forward(self, x):
        hidden = self.up(x).tanh()
        output = x + self.down(hidden)
        self.side = (hidden * self.gain)[:, :37] * self.probe(output)
        self.kept = self.probe.weight.T
        return output


def probed():
    return nn.Sequential(Probed(), Probed(), Probed())


PROBED_RULES = {"*.up": OUT, "*.down": IN}


def check_losses_kept_on_a_block(case):
    def side_losses(rt):
        model = rt.distribute(probed())
        loss = loss_of(rt, model) + sum(rt.mean(block.side.square()) for block in model)
        (loss + model[1].kept.square().sum()).backward()
        found = [gradient.clone() for gradient in gradients_of(model)]
        model(rt.shard_batch(ROWS[1]))
        rt.mean(model[1].side).backward()
        return found, gradients_of(model), model[0].kept + 0

    acts_alike(case, side_losses, every_plan(case, PROBED_RULES))


def check_the_graph_keeps_no_gathered_weights(case):
    rt, parts = case.rt, []

    def alive():
        return sum(part() is not None for part in parts)

    def forward(layer, x):
        parts.append(weakref.ref(layer.weight.untyped_storage()))
        return nn.Linear.forward(layer, x)

    kind = type("Noting", (nn.Linear,), {"forward": forward})
    model = rt.distribute(nn.Sequential(*(kind(32, 32) for _ in range(3))), FSDP)
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        loss = rt.mean(run(rt.shard_batch(ROWS[0])))
        case.expect(parts and alive() == 0, f"{alive()} weights are whole")
        loss.backward()
        case.expect(alive() == 0, f"{alive()} weights are whole after backward")
    loss = loss_of(rt, model)
    model[2].weight.detach().mul_(2)
    with case.raises(RuntimeError, "modified by an inplace operation: 2.weight"):
        loss.backward()


class Skipping(nn.Linear):
    def forward(self, x):
        chosen = x[:, :1] > 100
        return x + chosen * super().forward(x) / 1000 if chosen.any() else x


def check_a_block_that_some_ranks_skip(case):
    rt, rows = case.rt, ROWS[0].clone()
    rows[0, 0] = 200

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.PReLU(), Skipping(32, 32), Skipping(32, 32), nn.Linear(32, 32))

    alone, model = build(), rt.distribute(build(), FSDP)
    alone(rows).mean().backward()
    model(rows.chunk(rt.world_size)[rt.rank].to(DEVICE)).mean().backward()
    case.close(gradients_of(model), gradients_of(alone), atol=1e-6)


class Pruned(nn.Linear):
    def forward(self, x):
        self.weight.data *= self.weight.abs() > 0.05
        with torch.no_grad():
            self.bias.clamp_(min=0)
        return super().forward(x)


def check_a_running_model_may_change_its_parameters(case):
    def steps(rt):
        return train(rt, rt.distribute(nn.Sequential(Pruned(32, 67), Pruned(67, 33), nn.Linear(33, 1))))

    acts_alike(case, steps, [FSDP])


def check_second_derivatives_and_autograd_grad(case):
    def penalties(rt):
        model, x = rt.distribute(wide()), rt.shard_batch(ROWS[0]).clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (slope.norm(dim=1) - 1).square().mean().backward()
        parameters = list(model.parameters())
        first = torch.autograd.grad(loss_of(rt, model), parameters, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), parameters)
        found = [gradient.clone() for gradient in gradients_of(model)[:-1]]
        model.zero_grad()
        loss_of(rt, model).backward(create_graph=True)
        third = torch.autograd.grad(sum(each.norm() for each in gradients_of(model)), parameters)
        model.zero_grad()
        return slope, found, first, second, third

    def inner_steps(rt):
        model = rt.distribute(wide())
        weights = dict(model.named_parameters())
        for rows in map(rt.shard_batch, ROWS):
            loss = (torch.func.functional_call(model, weights, rows) - 1).square().mean()
            loss = loss + (rows @ weights["0.weight"].T).square().mean()
            gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            rate = 0.3 / torch.stack([gradient.norm() for gradient in gradients]).norm()
            weights = {name: w - rate * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
        loss.backward()
        return gradients_of(model)

    acts_alike(case, penalties)
    acts_alike(case, inner_steps)


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.norm = base, nn.BatchNorm1d(3)
        self.down, self.up = nn.Linear(base.in_features, 3), nn.Linear(3, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.norm(self.down(x)))


def check_layers_that_come_later_are_taken_in(case):
    def later(rt):
        model = rt.distribute(wide())
        train(rt, model, steps=1)
        torch.manual_seed(1 + rt.rank)
        model[4] = nn.Linear(34, 7, device=DEVICE)
        model.insert(4, nn.LayerNorm(34, device=DEVICE))
        found = train(rt, model)
        model.requires_grad_(False)
        torch.manual_seed(2 + rt.rank)
        model[2] = Adapter(model[2]).to(DEVICE)
        return found, train(rt, model), model[2].norm.running_var

    def assigned(rt):
        model = rt.distribute(wide())
        model.load_state_dict(wide().to(DEVICE).state_dict(), assign=True)
        found = train(rt, model)
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        return found, train(rt, model)

    acts_alike(case, later)
    acts_alike(case, assigned)


def check_a_copy_can_be_trained(case):
    def copied(rt):
        model = rt.distribute(wide())
        twin = copy.deepcopy(model)
        return train(rt, twin), train(rt, rt.distribute(twin)), list(model.parameters())

    acts_alike(case, copied)
    twin = copy.deepcopy(copy.deepcopy(case.rt.distribute(wide())))
    twin(ROWS[0][case.rt.rank].to(DEVICE)).sum().backward()
    with case.raises(dc.DriftError, "a copy of a distributed model.*rt.distribute"):
        torch.optim.SGD(twin.parameters(), 0.1).step()


def check_a_step_on_a_layer_that_was_not_taken_in_is_refused(case):
    rt = case.rt
    model = rt.distribute(nn.ModuleDict({"body": wide()}))
    model["head"] = nn.Linear(32, 1, device=DEVICE)
    model["head"](ROWS[0].to(DEVICE)).mean().backward()
    with case.raises(dc.UnsupportedError, "head.weight was added.*rt.distribute"):
        torch.optim.SGD(model.parameters(), 0.1).step()
    torch.optim.SGD(rt.distribute(model).parameters(), 0.1).step()
