"""What a program may do with its parameters between the model's calls."""

import copy
import io
from unittest import mock

import torch
from planned import DEVICE, FSDP, ROWS, acts_alike, every_plan, gradients_of, loss_of, seeded, train, wide
from torch import nn
from torch.nn import functional
from torch.optim import swa_utils

import distcore as dc
from distcore.logs import logger
from distcore_torch.models.sharded_parameter import ParameterLayout


def check_assigning_to_data_and_to_slices(case):
    def edits(rt):
        model = rt.distribute(wide())
        first, second, bias = model[0].weight, model[2].weight, model[0].bias
        before, row = first.data, first.detach()[66]
        first.data = first.data * 0.5
        second.data = torch.linspace(-0.2, 0.2, 34 * 67, device=DEVICE).view(34, 67)
        first.data[-2:] = first.data[:-2].mean(0, keepdim=True)
        first.data[3].zero_()
        second.data[:, 30:40] *= 2
        second.data.view(-1)[::7].add_(0.1)
        bias.data[[1, 60]] = 3.0
        with torch.no_grad():
            second.T[5] = second[:, 6]
            first[first > 0.08] = 0
            first.clamp_(min=-0.07).mul_(torch.arange(32.0, device=DEVICE) / 32)
            torch.add(bias, 1, out=bias)
        live = first.detach()[5:60:9]
        return before, row, train(rt, model), live, torch.tensor(second[33, :3].tolist())

    def vectors(rt):
        model = rt.distribute(wide())
        vector = nn.utils.parameters_to_vector(model.parameters())
        nn.utils.vector_to_parameters(vector.detach().flip(0), model.parameters())
        return train(rt, model)

    acts_alike(case, edits)
    acts_alike(case, vectors)
    weight = case.rt.distribute(wide(), FSDP)[0].weight
    with case.raises(dc.UnsupportedError, "0.weight is sharded.*new nn.Parameter"):
        weight.data = torch.ones(3, 32)
    with case.raises(dc.UnsupportedError, "0.weight.*full_tensor"):
        wide().to(DEVICE)[0].weight.data = weight.data
    with case.raises(dc.UnsupportedError, "0.weight.*full_tensor"):
        weight.share_memory_()


def check_numbers_read_from_parameters_and_gradients(case):
    def numbers(rt):
        model = rt.distribute(wide())
        loss_of(rt, model).backward()
        found = []
        for x in (model[0].weight, model[2].weight.grad, model[0].bias.grad, model[4].bias):
            results = [x.norm(), x.norm(1), x.norm(torch.inf), x.sum(), x.mean(), x.abs().max(), x.std()]
            results += [(x > 0).sum(), x.isfinite().all(), x.flatten()[2], x.square().sum().sqrt()]
            found += [each.item() for each in results] + [float(x.detach().min()), float(f"{x.norm():.9f}")]
            found += [float(str(x.detach().sum()).removeprefix("tensor(")[:4]), x.numpy(force=True).max()]
        return torch.tensor(found), torch.tensor([gradient.norm() for gradient in gradients_of(model)])

    acts_alike(case, numbers, atol=1e-5)


def check_initialising_again_however_the_ranks_are_seeded(case):
    def initialise(rt):
        model = rt.distribute(wide())
        torch.manual_seed(5 + rt.rank)
        model[0].reset_parameters()
        nn.init.orthogonal_(model[2].weight)
        nn.init.trunc_normal_(model[4].weight, std=0.1)
        model[2].bias.data.normal_()
        model[0].weight.data[60:].uniform_()
        model[4].bias.data = torch.randn(5, device=DEVICE)
        with torch.no_grad():
            model[2].weight += torch.randn_like(model[2].weight) / 100
        return train(rt, model)

    def reset(rt):
        model = rt.distribute(wide())
        torch.manual_seed(5 + rt.rank)
        model[0].reset_parameters()
        nn.init.orthogonal_(model[2].weight)
        return train(rt, model)

    acts_alike(case, initialise, every_plan(case)[1:])
    acts_alike(case, reset, [dc.Plan()])


def check_copies_that_differ_are_noticed(case):
    rt = case.rt
    model = rt.distribute(seeded(wide)())
    train(rt, model, steps=3)
    model[2].weight.detach().normal_(generator=torch.Generator(DEVICE).manual_seed(rt.rank))
    with case.raises(dc.DriftError, r"1 of the parameters.*\(34, 67\).*rt.distribute"):
        train(rt, model)
    train(rt, rt.distribute(model))
    bias, alias = model[0].bias, model[0].bias.data
    changes = [
        lambda: bias.data[-1].add_(rt.rank),
        lambda: alias.add_(rt.rank).neg_(),
        lambda: setattr(bias, "data", bias.data + rt.rank),
    ]
    for change in changes:
        loss_of(rt, model).backward()
        change()
        with case.raises(dc.DriftError):
            loss_of(rt, model).backward()
        rt.distribute(model)
    loss_of(rt, model).backward()
    torch.from_dlpack(bias.detach())[-1] += rt.rank  # No version counts this.
    with case.raises(dc.DriftError):
        for _ in range(32):
            loss_of(rt, model).backward()


def check_a_gradient_that_is_not_averaged_yet_is_refused(case):
    rt = case.rt
    for plan in (None, dc.Plan({"data": 2, "model": 2}, {"0": {"out": "model"}})):
        for use in (lambda p: p.grad.norm(), lambda p: setattr(p, "grad", None)):
            model = rt.distribute(seeded(wide)(), plan)
            x = torch.ones(2, model[0].in_features, device=DEVICE, requires_grad=True)
            x.register_hook(lambda _, use=use, model=model: use(model[2].weight))
            with case.raises(dc.UnsupportedError, "before the ranks have averaged"):
                model(x).sum().backward()


def check_a_change_of_an_assigned_tensor_is_refused(case):
    rt = case.rt
    model = rt.distribute(seeded(wide)(), dc.Plan(fsdp="data"))
    model[2].weight.data = weight = torch.ones(model[2].weight.shape, device=DEVICE)
    train(rt, model)
    weight *= 2
    with case.raises(dc.UnsupportedError, "2.weight has changed since"):
        loss_of(rt, model)
    model[2].weight.data = weight
    train(rt, model)


def check_shared_memory_stays_shared(case):
    def build():
        return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 32))

    def tied(rt):
        model = build().to(DEVICE)
        model[2].weight.data = model[0].weight.data
        model = rt.distribute(model)
        model[3].weight.data = model[0].weight.data
        return train(rt, model)

    acts_alike(case, tied, every_plan(case, {"?": {"out": "model"}}))
    model = build()
    model[2].weight.data = model[0].weight.data.T
    with case.raises(dc.UnsupportedError, "0.weight and 2.weight share memory"):
        case.rt.distribute(model, FSDP)


def check_converting_the_dtype(case):
    def convert(rt):
        model = rt.distribute(wide())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(rt, model.to(DEVICE), optimizer)
        model.half().double()
        case.expect(model[0].weight.dtype == model[0].weight.grad.dtype == torch.float64)
        optimizer.zero_grad()
        rt.mean(model(rt.shard_batch(ROWS[2].double())).square()).backward()
        optimizer.step()
        return train(rt, model.to(torch.float32), optimizer)

    acts_alike(case, convert, atol=3e-4)  # One unit of float16 where the rounding falls the other way.


class Complex(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(*s, dtype=torch.cfloat) for s in ((32, 67), (67, 34), (34, 5))))

    def forward(self, x):
        return super().forward(x.cfloat()).abs()


def check_complex_parameters(case):
    def steps(rt):
        model = rt.distribute(Complex())
        found = train(rt, model, torch.optim.Adam(model.parameters(), eps=1e-3))
        return [torch.view_as_real(each) for each in found], model[0].weight.grad.norm()

    acts_alike(case, steps, every_plan(case, {"0": {"out": "model"}, "1": {"in": "model"}}))


def check_averages_of_a_model(case):
    def averages(rt):
        model = rt.distribute(wide())
        by_hand = copy.deepcopy(model).requires_grad_(False)
        equal = swa_utils.AveragedModel(model)
        moving = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7))
        for _ in range(3):
            train(rt, model, steps=1)
            equal.update_parameters(model)
            moving.update_parameters(model)
            for mean, parameter in zip(by_hand.parameters(), model.parameters(), strict=True):
                mean.data = 0.9 * mean.data + 0.1 * parameter.data
        case.expect(type(by_hand[0].weight) is type(model[0].weight), "the copy is stored like the model")
        losses = [loss_of(rt, each) for each in (by_hand, equal, moving)]
        model.load_state_dict(moving.module.state_dict())
        return losses, train(rt, model)

    acts_alike(case, averages)


def check_a_list_and_an_optimizer_from_before_distribute(case):
    def earlier(rt):
        model = wide()
        parameters = list(model.parameters())
        optimizer = torch.optim.Adam(parameters, eps=1e-3)
        model = rt.distribute(model)
        norms = []
        for step in range(2):
            optimizer.zero_grad()
            (loss_of(rt, model, step) + parameters[0].square().sum() / 100).backward()
            norms.append(nn.utils.clip_grad_norm_(parameters, 0.1).item())
            nn.utils.clip_grad_value_(parameters, 0.004)
            optimizer.step()
            parameters[2].data *= 0.9
        parameters[0].requires_grad = False
        return torch.tensor(norms), train(rt, model), parameters

    def shared_with_another_model(rt):
        first, second = wide(), wide()
        second[0].weight, second[0].bias = first[0].weight, first[0].bias
        first, second = rt.distribute(first), rt.distribute(second)
        return train(rt, second), train(rt, first)

    acts_alike(case, earlier)
    acts_alike(case, shared_with_another_model)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


def check_using_parameters_outside_forward(case):
    def outside(rt):
        model = rt.distribute(wide())
        hidden, weight = model[1](model[0](rt.shard_batch(ROWS[0]))), model[2].weight
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        outputs = functional.linear(hidden, weight, model[2].bias) + hidden @ weight.T * (hidden @ whole.T)
        outputs = outputs + Product.apply(hidden, weight) + model[2](hidden) + hidden[:, :34] * weight[:, 0]
        scaled = model[2].bias * weight.norm()
        outputs = outputs + (scaled.full_tensor() if whole is not weight else scaled) * hidden[:, :34]
        penalty = sum(p.square().sum() + p.abs().mean() + torch.norm(p) for p in model.parameters())
        loss = rt.mean(outputs.square() / weight.norm()) + penalty / 100
        loss.backward()
        found = [gradient.clone() for gradient in gradients_of(model)]
        (weight @ weight.T - torch.eye(34, device=DEVICE)).square().sum().backward()
        model[0].bias.exp().sum().backward()
        return loss, found, gradients_of(model)

    acts_alike(case, outside, atol=1e-5)


def check_penalties_clipping_and_steps_gather_no_parameter(case):
    model = case.rt.distribute(wide(), FSDP)
    with mock.patch.object(
        ParameterLayout, "whole", autospec=True, side_effect=ParameterLayout.whole
    ) as gather:
        penalty = sum(p.square().mean() + torch.norm(p) + (p * p).abs().sum() for p in model.parameters())
        (loss_of(case.rt, model) + penalty).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for options in ({}, {"foreach": True}, {"fused": True}):
            torch.optim.AdamW(model.parameters(), **options).step()
    case.expect(not any(call.args[0].cuts for call in gather.call_args_list))


def check_a_large_gather_is_logged_once(case):
    weight = case.rt.distribute(nn.Linear(1100, 1000), FSDP).weight.detach()
    with mock.patch.object(logger, "warning") as warning:
        weight.full_tensor(), weight.norm()
        for _ in range(2):
            weight.sum(0)
    case.expect(warning.call_count == (case.rt.rank == 0))
    case.expect(all("plan_parameters.py" in call.args[1] for call in warning.call_args_list))


def check_saving_with_torch(case):
    def round_trip(rt):
        model, file = rt.distribute(wide()), io.BytesIO()
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
        train(rt, model, optimizer)
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        case.expect(all(type(tensor) is torch.Tensor for tensor in weights.values()))
        other = rt.distribute(wide())
        other.load_state_dict(weights)
        optimizer = torch.optim.Adam(other.parameters())
        optimizer.load_state_dict(state)
        return weights, train(rt, other, optimizer)

    acts_alike(case, round_trip)
    model = case.rt.distribute(wide(), FSDP)
    with case.raises(dc.MismatchError, "every rank must run this line.*checkpoint" * (case.rt.rank == 0)):
        if case.rt.rank == 0:
            torch.save(model.state_dict(), io.BytesIO())
        case.rt.barrier()


def check_ranks_cannot_pour_their_own_values_into_one_sharded_tensor(case):
    weight = case.rt.distribute(wide(), FSDP)[0].weight
    with case.raises(dc.UnsupportedError, "different values.*0.weight.*full_tensor"):
        torch.zeros_like(weight).add_(torch.full((67, 32), case.rt.rank, device=DEVICE))


def check_optimizers_that_are_not_elementwise(case):
    def steps(rt):
        model = rt.distribute(wide())
        train(rt, model, torch.optim.Adafactor(model.parameters()))
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(rt, model)).backward()
            return loss

        optimizer.step(closure)
        return list(model.parameters())

    acts_alike(case, steps, every_plan(case)[-2:], atol=1e-5)
