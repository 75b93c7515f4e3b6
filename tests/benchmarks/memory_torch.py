"""The PyTorch loop that memory.py measures."""

import torch
from torch import nn


def train(rt, plan, width, layers, batches):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())))

    model = rt.create(build, plan)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for batch in batches:
        rows = rt.shard_batch(batch)
        loss = rt.mean((model(rows) - rows).square())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()
