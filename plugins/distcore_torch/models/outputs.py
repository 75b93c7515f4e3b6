"""The tensors that a module returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from distcore_torch import _private
from distcore_torch.rows.tensor import Rows


def map_outputs(function: Callable[[torch.Tensor], torch.Tensor], output: Any) -> Any:
    """Apply a function to the tensors that a module returned. If it changes none, return the same object."""
    leaves, rebuild = _private.flatten(output)
    mapped = []
    for leaf in leaves:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, map_outputs(function, getattr(leaf, field.name, None)))
        mapped.append(function(leaf) if isinstance(leaf, torch.Tensor) else leaf)
    return output if all(new is old for new, old in zip(mapped, leaves, strict=True)) else rebuild(mapped)


def ordinary(value: Any) -> Any:
    """Gather a tensor that tensor parallelism has split, differentiably. Return anything else as it is."""
    if type(value) is Rows:
        return value.like(ordinary(value.part))
    return value.gathered() if hasattr(type(value), "gathered") else value
