"""`torch.optim` in checkpoints. Its state appears at the first step, so a load has to make it."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import attrs
import torch

from distcore.backend.checkpoints import Cell, Moment, Opaque, OptimizerState, Past, Slot
from distcore_torch.models.optimizers import repoint

_ADAM: dict[str, Moment] = {"exp_avg": "first", "exp_avg_sq": "second", "max_exp_avg_sq": "max_second"}
_NOT_SETTINGS = ("params", "param_names")


class TorchOptimizer(OptimizerState):
    lazy = True

    def __init__(self, optimizer: torch.optim.Optimizer, cell: Callable[[torch.Tensor], Cell]) -> None:
        repoint(optimizer)
        self.kind = type(optimizer).__name__
        self._optimizer = optimizer
        self._cell = cell
        self._members = [(p, group) for group in optimizer.param_groups for p in group["params"]]
        self._states = [optimizer.state.get(parameter, {}) for parameter, _ in self._members]
        self._loaded: set[int] = set()
        """The positions of the parameters whose state is replaced."""
        self._moments: dict[str, Moment] = {"step": "steps"}
        if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            self._moments |= _ADAM
        elif isinstance(optimizer, torch.optim.SGD):
            self._moments["momentum_buffer"] = "momentum"

    def parameters(self) -> Sequence[Hashable]:
        return [self._cell(parameter).identity for parameter, _ in self._members]

    def prepare(self, past: Past) -> None:
        trained = set(past.trained)
        for index, identity in enumerate(self.parameters()):
            saved = past.slots(index)
            if saved and past.same_kind:
                wanted = saved
            elif not past.same_kind or identity not in trained:
                wanted = self._needed(index, saved)
            else:  # It had no state yet.
                wanted = {}
                self._loaded.add(index)
            self._states[index] = {name: self._tensor(index, name, *form) for name, form in wanted.items()}

    def slots(self) -> Sequence[Slot]:
        return [
            Slot(name, self._noting(index, value), index, self._moments.get(name))
            for index, state in enumerate(self._states)
            for name, value in state.items()
            if isinstance(value, torch.Tensor)
        ]

    def others(self) -> Mapping[str, Cell | Opaque]:
        found: dict[str, Cell | Opaque] = {
            f"param_groups.{number}": Opaque(
                functools.partial(_settings, group), functools.partial(_configure, group), local=True
            )
            for number, group in enumerate(self._optimizer.param_groups)
        }
        return found | {"state": Opaque(self._plain_state, self._take_plain_state, local=True)}

    def finish(self) -> Any:
        for index in self._loaded:
            parameter, state = self._members[index][0], self._states[index]
            self._optimizer.state.pop(parameter, None)
            if state:
                self._optimizer.state[parameter] = state
        return self._optimizer

    def _needed(self, index: int, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the slots that a step would make. A parameter that is not being trained needs none."""
        parameter, group = self._members[index]
        if not (saved or parameter.requires_grad):
            return {}
        if "momentum_buffer" in self._moments:
            return {"momentum_buffer": (None, "")} if group["momentum"] else {}
        if "exp_avg" in self._moments:
            names = list(_ADAM)[: 3 if group["amsgrad"] else 2]
            return {"step": ((), "float32")} | dict.fromkeys(names, (None, ""))
        return {}

    def _tensor(self, index: int, name: str, shape: tuple[int, ...] | None, dtype: str) -> torch.Tensor:
        """Return the present slot if it fits, and else new memory that is laid out as a step's would be."""
        parameter, group = self._members[index]
        if name == "step":
            shape = ()
        present = self._states[index].get(name)
        is_dense = isinstance(present, torch.Tensor) and present.layout is torch.strided
        if is_dense and present.shape == (parameter.shape if shape is None else shape):
            return present
        if shape is None:
            is_float = not dtype or getattr(torch, dtype).is_floating_point
            return torch.zeros_like(parameter.detach(), dtype=None if is_float else getattr(torch, dtype))
        if shape:
            return parameter.detach().new_zeros(shape, dtype=getattr(torch, dtype))
        on_device = group.get("fused") or group.get("capturable")
        return torch.zeros((), dtype=getattr(torch, dtype), device=parameter.device if on_device else "cpu")

    def _noting(self, index: int, tensor: torch.Tensor) -> Cell:
        cell = self._cell(tensor)

        def put(value: Any) -> Any:
            self._loaded.add(index)
            return cell.put(value)

        return attrs.evolve(cell, put=put, identity=None)

    def _plain_state(self) -> dict[int, dict[str, Any]]:
        """Return what is no tensor, such as SparseAdam's step and the history of L-BFGS."""
        states = (self._optimizer.state.get(parameter, {}) for parameter, _ in self._members)
        plain = ({k: v for k, v in state.items() if not isinstance(v, torch.Tensor)} for state in states)
        return {index: values for index, values in enumerate(plain) if values}

    def _take_plain_state(self, saved: dict[int, dict[str, Any]]) -> None:
        for index in saved.keys() & range(len(self._states)):
            self._states[index].update(saved[index])
            self._loaded.add(index)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_SETTINGS and not callable(value)}


def _configure(group: dict[str, Any], settings: dict[str, Any]) -> None:
    group.update({name: value for name, value in settings.items() if name not in _NOT_SETTINGS})
