"""What the manual's samples on PyTorch take for granted."""

import contextlib

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import distcore as dc


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))

    def forward(self, x):
        return self.blocks(x)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def losses(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


def leave_a_finished_run(rt):
    with contextlib.nullcontext(rt) if rt else dc.init("torch") as rt:
        model = Model()
        dc.checkpoint.export_model(rt, "path/to/SmolLM2-135M", model)
        dc.checkpoint.Manager(rt, "run").finish(100, {"model": model, "optimizer": make_optimizer(model)})


def given(rt, code):
    if any(text in code for text in ("step-00000100", ".follow(", "SmolLM2")):
        leave_a_finished_run(rt)
    model = Model()
    optimizer = make_optimizer(model)
    if rt and not any(call in code for call in ("rt.distribute(", "rt.place(", "DistributedDataParallel(")):
        model, optimizer = rt.distribute(model, optimizer=optimizer)
    batch = torch.randn(13, 4), torch.arange(13) % 3
    dataset, whole = TensorDataset(*batch), tuple(part[:12] for part in batch)

    def train_step(*_):
        optimizer.zero_grad()
        losses(model, whole).mean().backward()
        optimizer.step()

    return {
        **{"torch": torch, "F": functional, "DataLoader": DataLoader},
        **{"model": model, "optimizer": optimizer, "make_model": Model, "make_optimizer": make_optimizer},
        **{
            "dataset": dataset,
            "loader": DataLoader(dataset, 4, drop_last=True),
            "source": [batch],
            "batches": [whole] * 2,
        },
        **{"batch_for": lambda step: whole, "first_half": whole, "second_half": whole},
        **{"losses": losses, "per_example_losses": losses},
        "loss_fn": lambda model, batch: losses(model, batch).mean(),
        "loss_of": lambda batch: losses(model, batch).mean(),
        "evaluate": lambda model: losses(model, whole).mean().item(),
        **{"train": train_step, "train_step": train_step, "steps": 3, "epochs": 2, "blocks_per_device": 1},
    }
