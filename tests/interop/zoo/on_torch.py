import common
import torch
from torch import nn


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.square = nn.Linear(8, 8)
        self.dense = nn.Linear(8, 131)
        self.line = nn.Conv1d(8, 8, 2)
        self.conv = nn.Conv2d(4, 4, (2, 3))
        self.up = nn.ConvTranspose2d(4, 4, (2, 3), stride=2)
        self.depthwise = nn.Conv2d(4, 8, 2, groups=4)
        self.layer = nn.LayerNorm(8, common.NORM_EPSILON)
        self.batch = nn.BatchNorm2d(4, common.NORM_EPSILON)
        self.group = nn.GroupNorm(2, 4, common.NORM_EPSILON)
        self.rms = nn.RMSNorm(8, common.NORM_EPSILON)
        self.attn = nn.MultiheadAttention(8, 2, batch_first=True)
        self.stack = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


@torch.no_grad()
def build(seed):
    model = Zoo().eval()
    for number, tensor in enumerate(model.state_dict().values()):
        tensor.copy_(torch.from_numpy(common.starting_values(tensor.shape, number, seed)))
    return model


def optimizers(model):
    return {
        "adam": torch.optim.AdamW(model.parameters(), common.RATE, eps=common.EPSILON, weight_decay=0),
        "sgd": torch.optim.SGD(model.parameters(), common.RATE, common.MOMENTUM),
    }


def step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().square() + 0.1
    optimizer.step()


def weights(model):
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def moments(model, adam):
    return [(parameter, adam.state[parameter]["exp_avg"]) for parameter in model.parameters()]


@torch.no_grad()
def outputs(model):
    text, image = torch.from_numpy(common.TEXT), torch.from_numpy(common.IMAGE).permute(0, 3, 1, 2)
    found = {name: getattr(model, name)(image).permute(0, 2, 3, 1) for name in common.IMAGE_LAYERS}
    found |= {name: getattr(model, name)(text) for name in common.TEXT_LAYERS if name not in ("attn", "line")}
    return found | {
        "embed": model.embed(torch.from_numpy(common.TOKENS)),
        "line": model.line(text.mT).mT,
        "attn": model.attn(text, text, text)[0],
    }


@torch.no_grad()
def flattening(seed):
    layers = {"first": nn.Conv2d(4, 3, 2), "down": nn.Linear(60, 7), "up": nn.Linear(7, 12)}
    model = nn.ModuleDict(layers | {"last": nn.Conv2d(2, 1, 2)})
    for number, tensor in enumerate(model.parameters()):
        tensor.copy_(torch.from_numpy(common.starting_values(tensor.shape, number, seed)))
    return {"model": model, "adam": optimizers(model)["adam"]}


@torch.no_grad()
def flattened_output(model):
    flat = model.first(torch.from_numpy(common.IMAGE).permute(0, 3, 1, 2)).flatten(1)
    return model.last(model.up(model.down(flat)).view(-1, 2, 2, 3)).permute(0, 2, 3, 1).numpy()
