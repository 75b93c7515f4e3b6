"""Tensor parallelism: a layer gets its weight as a `Split`, whose operations compute on this rank's part."""

import torch

from distcore_torch.models import split_activations  # noqa: F401  (It fills in rules.)
from distcore_torch.models.split import Split
from distcore_torch.models.stored import Stored
from distcore_torch.parallel.model import TorchModel


def apply(model: TorchModel) -> None:
    """Have the model's code compute on split parameters."""
    model.on_use.append(_as_split)


def _as_split(part: torch.Tensor, stored: Stored) -> torch.Tensor:
    """Keep one dimension split, and gather any others."""
    # A rank with no part would compute on empty tensors, which some kernels do not survive.
    kept = next((dim for dim, cut in stored.model_cuts.items() if not cut.leaves_out_a_peer), None)
    for dim, cut in stored.model_cuts.items():
        if dim != kept:
            part = cut.gather(part, dim)
    return part if kept is None else Split.of(part, kept, stored.model_cuts[kept], stored.path)
