"""Checking a few steps under a plan against one device."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from distcore.backend.training import Step, Training
from distcore.errors import ArgumentError
from distcore.plans import Plan
from distcore.tensors import Tensor, nest

_NOISE = 1e-6
"""Gradient elements below this share of the largest are mostly rounding, which Adam turns into full steps."""
_FLOOR = 1e-2
"""A gradient smaller than this share of the largest is judged as if it were that large."""


@attrs.frozen
class Comparison:
    """The outcome of `Runtime.compare`, the same on every rank. It is true if nothing differed."""

    steps: int
    """How many ran. It stops at the first that differs."""
    error: float
    """The relative error of what differed, or else the largest seen."""
    differs: str | None = None
    """``"gradient"``, ``"value"`` or ``"loss"``."""
    parameter: str | None = None
    """The path of the first parameter, in the model's order, whose gradient or value differs."""

    def __bool__(self) -> bool:
        return self.differs is None

    def __str__(self) -> str:
        if self:
            return f"{self.steps} steps match one device, within {self.error:.1e}"
        what = f"the {self.differs} of {self.parameter}" if self.parameter else "the loss"
        hint = " Do make_model's weights, or the model's random draws, change from call to call?"
        finding = f"In step {self.steps}, {what} differs from one device's by {self.error:.1e}."
        return finding + hint * (self.steps == 1)


def compare(
    rt: Any,
    training: Training,
    plan: Plan,
    make_model: Callable[[], Any],
    make_optimizer: Callable[[Any], Any],
    losses: Callable[[Any, Any], Tensor],
    batches: Iterable[Any],
    rtol: float,
) -> Comparison:
    """See `Runtime.compare`. Rank 0 also trains the undistributed model, and shares its verdicts."""
    ops = training.ops

    def plain_mean(model: Any, batch: Any) -> Tensor:
        values = losses(model, batch)
        return ops.sum(values) / math.prod(values.shape)

    model = make_model()
    model, optimizer = rt.distribute(model, plan, optimizer=make_optimizer(model))
    distributed = training.stepper(model, optimizer, lambda model, batch: rt.mean(losses(model, batch)), True)
    if rt.rank == 0:
        model = make_model()
        alone = training.stepper(model, make_optimizer(model), plain_mean, False)
    judge, outcome = _Judge(rtol), None
    for batch in batches:
        got, verdict = _on_host(rt, distributed(rt.shard_batch(batch))), None
        if rt.rank == 0:
            whole = nest.map_leaves(ops, lambda leaf: leaf if ops.is_tensor(leaf) else rt.tensor(leaf), batch)
            verdict = attrs.astuple(judge(got, _on_host(rt, alone(whole))))
        if not (outcome := Comparison(*rt.backend.job.reduce(verdict, lambda verdicts: verdicts[0]))):
            break
    if outcome is None:
        raise ArgumentError("compare: there are no batches. Give a few global ones.")
    return outcome


def _on_host(rt: Any, step: Step) -> Step:
    def gathered(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {path: rt.gather(t).astype(np.float64) for path, t in tensors.items() if t is not None}

    return Step(rt.gather(step.loss).astype(np.float64), gathered(step.gradients), gathered(step.state))


class _Judge:
    def __init__(self, rtol: float) -> None:
        self._rtol = rtol
        self._steps = 0
        self._worst = 0.0
        self._noisy: dict[str, np.ndarray] = {}

    def __call__(self, got: Step, wanted: Step) -> Comparison:
        self._steps += 1
        largest = max(map(_norm, wanted.gradients.values()), default=0.0)
        peak = max((np.abs(gradient).max(initial=0) for gradient in wanted.gradients.values()), default=0.0)
        errors: list[tuple[str, str | None, float]] = []
        for path in dict.fromkeys([*wanted.gradients, *got.gradients]):
            mine, theirs = got.gradients.get(path), wanted.gradients.get(path)
            errors.append(("gradient", path, _error(mine, theirs, _FLOOR * largest)))
            if mine is not None and theirs is not None and mine.shape == theirs.shape:
                noisy = (np.abs(theirs) < _NOISE * peak) & (mine != theirs)
                self._noisy[path] = self._noisy.get(path, False) | noisy
        for path, theirs in wanted.state.items():
            mine = got.state.get(path)
            if mine is not None and mine.shape == theirs.shape:
                mine = np.where(self._noisy.get(path, False), theirs, mine)
            errors.append(("value", path, _error(mine, theirs, _FLOOR * math.sqrt(theirs.size))))
        errors.append(("loss", None, _error(got.loss, wanted.loss, 0.0)))
        for differs, parameter, error in errors:
            if not error <= self._rtol:
                return Comparison(self._steps, error, differs, parameter)
            self._worst = max(self._worst, error)
        return Comparison(self._steps, self._worst)


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.ravel()))


def _error(got: np.ndarray | None, wanted: np.ndarray | None, floor: float) -> float:
    if got is None or wanted is None or got.shape != wanted.shape:
        return math.inf
    return _norm(got - wanted) / (max(_norm(wanted), floor) or 1.0)
