"""Training steps in PyTorch, with distcore and with the framework's own tools."""

import functools
import itertools

import steps
import torch
import torch.distributed as dist
from race import Trial
from torch import nn
from torch.nn import functional

import distcore as dc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BY_OUTPUT, BY_INPUT = ("query", "key", "value", "up"), ("out", "down")
PLANS = {
    "tensor-parallel": dc.Plan(
        {"model": -1},
        {f"*.{name}": {"out": "model"} for name in BY_OUTPUT}
        | {f"*.{name}": {"in": "model"} for name in BY_INPUT},
    ),
    "fsdp": dc.Plan(fsdp="data"),
}


def dense(weight, bias):
    layer = nn.Linear(*weight.shape, device="meta")
    layer.weight, layer.bias = (nn.Parameter(torch.tensor(x).contiguous()) for x in (weight.T, bias))
    return layer


class Block(nn.Module):
    def __init__(self, layers):
        super().__init__()
        for name, arrays in layers.items():
            self.add_module(name, dense(*arrays))

    def forward(self, x):
        normal = functional.layer_norm(x, [steps.WIDTH])
        heads = (
            layer(normal).unflatten(-1, (-1, steps.WIDTH // steps.HEADS)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(functional.layer_norm(x, [steps.WIDTH]))))


def perceptron(processes):
    layers, batch = steps.perceptron(processes)
    model = nn.Sequential(*(part for arrays in layers for part in (dense(*arrays), nn.Tanh())))
    return model, [torch.from_numpy(array) for array in batch]


def transformer():
    blocks, batch = steps.transformer()
    return nn.Sequential(*map(Block, blocks)), [torch.from_numpy(array) for array in batch]


def training(model, batch, mean=torch.mean, overall=float, set_to_none=True):
    """`overall` gives the global loss from this rank's."""
    optimizer = torch.optim.SGD(model.parameters(), steps.RATE)
    inputs, targets = batch

    def step():
        optimizer.zero_grad(set_to_none)
        loss = mean(functional.mse_loss(model(inputs), targets, reduction="none"))
        loss.backward()
        optimizer.step()
        if loss.is_cuda:
            torch.cuda.synchronize()
        return loss.detach()

    return Trial(step, lambda: [overall(step()) for _ in range(steps.CHECKED_STEPS)])


def on_device(model, batch):
    return model.to(DEVICE), [tensor.to(DEVICE) for tensor in batch]


def with_distcore(rt, layout=None):
    model, batch = transformer() if layout else perceptron(rt.world_size)
    model = rt.distribute(model, PLANS.get(layout))
    return training(model, rt.shard_batch(batch), rt.mean)


def _on_own_rows(place, model, batch, **options):
    def overall(loss):
        dist.all_reduce(loss)
        return loss / place.size

    return training(model, [each.chunk(place.size)[place.rank] for each in batch], overall=overall, **options)


def bare(place):
    return training(*on_device(*perceptron(1)))


def data_parallel(place, set_to_none=True, **options):
    model, batch = on_device(*perceptron(place.size))
    model = nn.parallel.DistributedDataParallel(model, **options)
    return _on_own_rows(place, model, batch, set_to_none=set_to_none)


@functools.cache
def line_of(size):
    return dist.device_mesh.init_device_mesh(DEVICE, (size,))


def tensor_parallel(place, layout):
    from torch.distributed.tensor import DTensor, Replicate, parallel

    def share(block):
        """Have the gradients from the query, the key and the value take one all-reduce."""
        latest = [None, None]

        def replicated(layer, inputs):
            if latest[0] is not inputs[0]:
                latest[:] = inputs[0], DTensor.from_local(inputs[0], mesh, [Replicate()], run_check=False)
            return latest[1]

        for layer in (block.query, block.key, block.value):
            layer.register_forward_pre_hook(replicated, prepend=True)

    (model, batch), mesh = on_device(*transformer()), line_of(place.size)
    styles = {name: parallel.ColwiseParallel() for name in BY_OUTPUT}
    styles |= {name: parallel.RowwiseParallel() for name in BY_INPUT}
    for block in model:
        parallel.parallelize_module(block, mesh, styles)
        share(block)
    return training(model, batch)


def fully_sharded(place, layout, prefetch=False, **options):
    from torch.distributed.fsdp import fully_shard

    model, batch = on_device(*transformer())
    for module in (*model, model):
        fully_shard(module, mesh=line_of(place.size), **options)
    if prefetch:
        model._set_unshard_async_op(True)
        for block, following in itertools.pairwise(model):
            block.set_modules_to_forward_prefetch([following])
    return _on_own_rows(place, model, batch)
