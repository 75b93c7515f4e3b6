"""Tensor parallelism: column- and row-parallel layers, which get their weights as `SplitTensor`s."""

import torch

from distcore_torch.models.sharded_parameter import ParameterLayout
from distcore_torch.parallel.model import TorchModel
from distcore_torch.parallel.tensor import rules  # noqa: F401  (It fills in their table.)
from distcore_torch.parallel.tensor.split_tensor import SplitTensor


def apply(model: TorchModel) -> None:
    """Have the model's code compute on split parameters."""
    model.on_use.append(_as_split)


def _as_split(part: torch.Tensor, stored: ParameterLayout) -> torch.Tensor:
    """Keep one dimension split, and gather any others."""
    # A rank with no part would compute on empty tensors, which some kernels do not survive.
    kept = next((dim for dim, cut in stored.model_cuts.items() if not cut.leaves_out_a_peer), None)
    for dim, cut in stored.model_cuts.items():
        if dim != kept:
            part = cut.gather(part, dim)
    return part if kept is None else SplitTensor.of(part, kept, stored.model_cuts[kept], stored.path)
