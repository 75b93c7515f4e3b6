from collections import OrderedDict

import torch
from released_runs import BATCH_SIZE, EXAMPLES, PLAN
from torch import nn


def start(rt, seed):
    torch.manual_seed(seed)
    layers = OrderedDict(up=nn.Linear(6, 10), norm=nn.LayerNorm(10), down=nn.Linear(10, 3))
    model = rt.distribute(nn.Sequential(layers), PLAN)
    groups = [
        {"params": [model.up.weight, model.down.weight], "weight_decay": 0.1},
        {"params": [model.up.bias, model.down.bias, *model.norm.parameters()], "lr": 0.02, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, 0.01)
    loader = torch.utils.data.DataLoader(torch.from_numpy(EXAMPLES), BATCH_SIZE, shuffle=True)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
        "input": rt.shard_batches(loader),
        "generator": torch.Generator().manual_seed(seed),
    }


def state_dicts(trained):
    """PyTorch's own idiom, in which the state holds what `state_dict` returns."""
    model = nn.Linear(2, 1)
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    optimizer = torch.optim.Adam(model.parameters())
    if trained:
        model(torch.ones(2)).backward()
        optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def step(rt, state, batch):
    state["optimizer"].zero_grad()
    rt.mean((state["model"](batch) - 1).square()).backward()
    state["optimizer"].step()
    state["schedule"].step()


def tensors(state):
    found = {"rates": torch.tensor(state["schedule"].get_last_lr())}
    for name, parameter in state["model"].named_parameters():
        found[name] = parameter.detach()
        found |= {f"{name}.{slot}": value for slot, value in state["optimizer"].state[parameter].items()}
    return found


def draws(state):
    return [torch.rand(()).item(), torch.rand((), generator=state["generator"]).item()]
