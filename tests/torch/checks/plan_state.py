"""What each rank stores under a plan, and what is refused."""

import copy

import torch
from planned import DEVICE, FSDP, IN, OUT, WIDE_RULES, adam, hybrid, normal, seeded, squares, tensor, wide
from torch import nn

import distcore as dc


def step(model, optimizer, rows, mean=torch.mean):
    mean(squares(model, rows)).backward()
    optimizer.step()
    optimizer.zero_grad()


def check_each_rank_holds_its_share_of_what_rank_0_had(case):
    rt, (first, second, _) = case.rt, normal(4, 32)
    plan, described = hybrid(WIDE_RULES), rt.backend.parameters_of(wide)
    alone, model = seeded(wide)(), seeded(wide, rt.rank)()
    reference, optimizer = adam(alone), adam(model)
    step(alone, reference, first)
    step(model, optimizer, first)
    rt.distribute(model, plan, optimizer=optimizer)
    step(alone, reference, second)
    step(model, optimizer, rt.shard_batch(second), rt.mean)
    case.close(rt.gather(model.state_dict()), alone.state_dict(), atol=1e-6)
    specs = plan.apply(described, rt.devices).specs
    case.expect(specs["0.weight"].dims == ("model", "data") and specs["0.bias"].dims == ("model",))
    for name, parameter in model.named_parameters():
        state, spec = optimizer.state[parameter], specs[name]
        for held in (parameter, state["exp_avg"], state["exp_avg_sq"]):
            local, full_shard = held.to_local(), torch.Size(spec.shard_shape(parameter.shape))
            case.expect(local.shape == spec.local_shape(parameter.shape, rt.rank), name)
            case.expect(local.untyped_storage().nbytes() <= 4 * full_shard.numel(), name)
    fresh = seeded(wide, 9)()
    model.load_state_dict(fresh.state_dict())
    case.close(model(rt.shard_batch(first)), rt.shard_batch(fresh(first)), atol=1e-6)


def check_create_never_holds_the_whole_model(case):
    def build():
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
        model.extend(copy.deepcopy(model[0]) for _ in range(4))
        model[1].weight = model[0].weight
        for layer in model:
            nn.init.orthogonal_(layer.weight)
            whole.append(sum(each.weight.untyped_storage().nbytes() > 0 for each in model[1:]))
        return model

    rt, rows = case.rt, normal(4, 64)[0]
    for plan in (FSDP, hybrid({"3": OUT, "4": IN})):
        whole = []
        model = rt.create(seeded(build, rt.rank), plan)
        case.expect(max(whole) <= 2, f"{whole} weights were whole")
        alone = seeded(build)()
        case.expect(rt.distribute(model, plan) is model and model[1].weight is model[0].weight)
        case.equal(model.state_dict(), alone.state_dict())
        rt.mean(squares(model, rt.shard_batch(rows))).backward()
        squares(alone, rows).mean().backward()
        case.close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()], atol=1e-6)
    with case.raises(dc.UnsupportedError, "0.weight is a DTensor that this plan"):
        rt.distribute(model, FSDP)


def check_bad_plans_leave_the_model_alone(case):
    rt, model = case.rt, nn.TransformerEncoderLayer(12, 2, 8)
    for plan, message in [
        (tensor({"linear3": OUT}), "rule 'linear3'.*matches no layer"),
        (tensor({"self_attn.out_proj": IN}), "through an attention head"),
        (dc.Plan({"model": 3}), "3"),
    ]:
        with case.raises(dc.PlanError, message):
            rt.distribute(model, plan)
    with case.raises(dc.UnsupportedError, "mesh's order"):
        rt.distribute(model, dc.Plan({"a": 2, "b": 2}, {"linear1": {"out": ["b", "a"]}}))
    case.expect(all(type(parameter) is nn.Parameter for parameter in model.parameters()))
    with case.raises(dc.UnsupportedError, "bare tensor"):
        rt.distribute({"w": torch.ones(64, 64)}, FSDP)
    with case.raises(dc.UnsupportedError, "max_norm"):
        rt.distribute(nn.Embedding(64, 64, max_norm=1.0), FSDP)


def check_misuse_of_a_sharded_model_is_an_error(case):
    rt = case.rt
    table = rt.distribute(nn.Sequential(nn.Embedding(9, 4)), tensor({"0": IN}))
    with case.raises(IndexError):
        table(torch.tensor([9], device=DEVICE))
    experts = rt.distribute(nn.ModuleList(nn.Linear(32, 32) for _ in range(2)), FSDP)
    with case.raises(dc.CommunicationError, "the same blocks in the same order"):
        experts[rt.rank % 2](torch.ones(32, device=DEVICE))
