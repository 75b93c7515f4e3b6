"""Keeping optimizers in step with parameters that sharding has replaced."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distcore_torch._private import untraced
from distcore_torch.models.retired import Retired, successor_of


def repoint(optimizer: torch.optim.Optimizer) -> None:
    """Give an optimizer the sharded parameters for those that they replaced, with its state split alike."""
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if type(old) is Retired:
                group["params"][position] = successor_of(old)
                if old in optimizer.state:
                    optimizer.state[successor_of(old)] = optimizer.state.pop(old)
    for parameter, state in optimizer.state.items():
        if hasattr(parameter, "settle"):
            for name, value in state.items():
                is_other = type(value) is not type(parameter) and isinstance(value, torch.Tensor)
                if is_other and name != "step" and value.shape == parameter.shape and value.ndim:
                    state[name] = parameter.like(value)


def move_state(optimizer: torch.optim.Optimizer) -> None:
    """Put what an optimizer keeps for a parameter on its device. Counters stay where they are."""
    for parameter, values in optimizer.state.items():
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.ndim and value.device != parameter.device:
                values[name] = value.to(parameter.device)


@functools.cache
def watch_steps() -> None:
    """Have every optimizer repointed before its steps, also one that `distribute` was not given."""
    register_optimizer_step_pre_hook(_before_step)


@untraced
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    repoint(optimizer)
