"""The fault suite's steps on PyTorch."""

import collections

import torch
import torch._dynamo  # The optimizers import it, and this way all jobs share the cost.
from torch import nn


def total(tensor):
    return float(tensor.sum().full_tensor())


def training_step(rt, plan, width):
    layers = {"up": nn.Linear(width, width), "relu": nn.ReLU(), "down": nn.Linear(width, width)}
    model = nn.Sequential(collections.OrderedDict(layers))
    model, optimizer = rt.distribute(model, plan, optimizer=torch.optim.SGD(model.parameters(), 0.01))

    def step(batch):
        loss = rt.mean(model(batch).square().mean(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step
