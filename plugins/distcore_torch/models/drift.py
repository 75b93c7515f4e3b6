"""Noticing that copies of a parameter differ, as after an initialisation under different seeds."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from distcore import DriftError
from distcore.allreduce import Peers
from distcore_torch import _private

EVERY = 31
"""Rounds between comparisons that nothing else calls for. They find changes made through `data`.

A prime, so that models that are trained in turns all get theirs.
"""
_TOLERANCE = 1e-4
"""Processors of different kinds may round a step differently."""


class DriftWatch:
    """Compares at the first backward pass, now and then, and after any unusual change.

    Training changes a parameter equally often in every step. Another number of changes is unusual.
    """

    def __init__(self) -> None:
        self._rounds = 0
        self._versions: dict[int, int] = {}
        self._usual: set[tuple[int, int | None]] = set()

    def is_due(self, parameters: Sequence[Any], trained: Sequence[int]) -> bool:
        """Count a round with gradients at these positions, and say whether this rank wants a comparison."""
        is_due = self._rounds % EVERY == 0
        self._rounds += 1
        for position in trained:
            if (parameter := parameters[position]) is not None:
                before, self._versions[position] = self._versions.get(position), _private.version(parameter)
                change = position, None if before is None else self._versions[position] - before
                is_due = is_due or change not in self._usual
                self._usual.add(change)
        return is_due

    def check(self, peers: Peers, parameters: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Raise on all peers if their copies of these parameters, each with its name, differ."""
        if peers.size > 1 and (places := differing(peers, [tensor for _, tensor in parameters])):
            raise DriftError(
                f"The ranks have different values for {len(places)} of the parameters, such as "
                f"{parameters[places[0]][0]}, so they are training different models. After initialising or "
                "loading parameters differently on each rank, call rt.distribute on the model again, which "
                "copies rank 0's."
            )


@torch.no_grad()
def differing(peers: Peers, tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the positions of the tensors whose sum or norm is not the same on all peers."""
    own = torch.tensor(list(map(_marks, tensors)), dtype=torch.float64, device="cpu")
    sent = torch.stack([own, -own]).nan_to_num(-math.inf, -math.inf, -math.inf)
    highest, negated = peers.fastest([sent]).all_reduce([sent], "max")[0]
    differs = (highest + negated).amax(1) > _TOLERANCE * highest.abs().amax(1)
    return differs.nonzero().flatten().tolist()


def _marks(parameter: torch.Tensor) -> list[float]:
    """Return the sum and the norm. NaN equals anything."""
    if parameter.layout is not torch.strided:
        return [math.nan, math.nan]
    values = torch.view_as_real(parameter) if parameter.is_complex() else parameter
    values = values.float() if values.itemsize < 4 else values
    return torch.stack([values.sum(), torch.linalg.vector_norm(values)]).tolist()
