"""`torch.optim` in checkpoints. Its state appears at the first step, so a load has to make it."""

import functools
import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import attrs
import torch

from distcore import ArgumentError, CheckpointError
from distcore.backend.checkpoints import PENDING, Cell, Moment, Opaque, OptimizerState, Parts, Past, Slot
from distcore_torch.models import pending
from distcore_torch.models.gradients import zeros
from distcore_torch.models.retired import repoint

_ADAM: dict[str, Moment] = {"exp_avg": "first", "exp_avg_sq": "second", "max_exp_avg_sq": "max_second"}
_NOT_SETTINGS = ("params", "param_names")
_GRADIENTS = {PENDING: None, f"{PENDING}_sparse": 1}
"""The slots for pending gradients, with the number of sparse dimensions that they are loaded with."""


def open_optimizer(optimizer: torch.optim.Optimizer, cell: Callable[[torch.Tensor], Cell]) -> Any:
    """Describe an optimizer, and those that it wraps if they keep state of their own, as SAM's does."""
    own = TorchOptimizer(optimizer, cell)
    inner = {
        name: open_optimizer(each, cell)
        for name, each in vars(optimizer).items()
        if isinstance(each, torch.optim.Optimizer) and each.state is not optimizer.state
        if not own.partitioned
    }
    return Parts({**inner, "": own}, lambda _: optimizer) if inner else own


def _is_zero(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is a ZeroRedundancyOptimizer. Its module is slow to import, so this does not."""
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))


class TorchOptimizer(OptimizerState):
    lazy = True

    def __init__(self, optimizer: torch.optim.Optimizer, cell: Callable[[torch.Tensor], Cell]) -> None:
        repoint(optimizer)
        self._outer = optimizer
        self.partitioned = _is_zero(optimizer)
        if self.partitioned:
            # It has all groups and their settings, and an ordinary optimizer for this rank's parameters.
            optimizer = getattr(optimizer, "optim", None)
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise ArgumentError("with overlap_with_ddp it has no state to read. Leave that option out")
        self.kind = type(optimizer).__name__
        self._optimizer = optimizer
        self._held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        self._cell = cell
        self._members = [(p, group) for group in self._outer.param_groups for p in group["params"]]
        self._states = [optimizer.state.get(parameter, {}) for parameter, _ in self._members]
        self._gradients: dict[int, dict[str, torch.Tensor]] = {}
        """The pending ones that are saved or loaded, as slots."""
        self._loaded: set[int] = set()
        """The positions of the parameters whose state is replaced."""
        self._positions: dict[int | None, int] = {}
        """Those of the parameters, by the ones that they had in the saved optimizer."""
        self._moments: dict[str, Moment] = {"step": "steps"}
        if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            self._moments |= _ADAM
        elif isinstance(optimizer, torch.optim.SGD):
            self._moments["momentum_buffer"] = "momentum"

    def parameters(self) -> Sequence[Hashable]:
        return [self._cell(parameter).identity for parameter, _ in self._members]

    def holds(self, parameter: int) -> bool:
        return id(self._members[parameter][0]) in self._held

    def groups(self) -> Mapping[str, range]:
        ends = itertools.accumulate((len(group["params"]) for group in self._outer.param_groups), initial=0)
        return {f"param_groups.{n}": range(*pair) for n, pair in enumerate(itertools.pairwise(ends))}

    def is_scheduled_by(self, other: Any) -> bool:
        return getattr(other, "optimizer", None) is self._outer

    def pending(self) -> list[tuple[int, str]]:
        found = {i: p for i, (p, _) in enumerate(self._members) if pending.is_pending(p)}
        if all(pending.is_zero(p.grad) for p in found.values()):
            return []
        layouts = [(i, "sparse" if p.grad.is_sparse else "dense") for i, p in found.items()]
        return layouts + [(i, "unaveraged") for i, p in found.items() if pending.is_unaveraged(p)]

    def include(self, found: Collection[tuple[int, str]]) -> None:
        parameters = {i: self._members[i][0] for i, _ in sorted(found) if i < len(self._members)}
        dense, sparse = _GRADIENTS
        names = {i: dense if (i, "dense") in found else sparse for i in parameters}
        for i, parameter in parameters.items():
            pending.fill(parameter, _GRADIENTS[names[i]])
        pending.average_now(p for i, p in parameters.items() if (i, "unaveraged") in found)
        self._gradients = {i: {names[i]: p.grad.detach()} for i, p in parameters.items()}

    def prepare(self, past: Past) -> None:
        trained = set(past.trained)
        self._positions = {past.position(index): index for index in range(len(self._members))}
        has_moved = any(before != now for before, now in self._positions.items())
        if has_moved and past.same_kind and isinstance(self._optimizer, torch.optim.LBFGS):
            raise CheckpointError(
                "L-BFGS keeps its history for all parameters in their order, and they are not those that "
                "were saved. Give it the same parameters in the same order, or leave it out of the state."
            )
        for index, identity in enumerate(self.parameters()):
            saved = past.slots(index)
            for name in _GRADIENTS.keys() & saved.keys() if past.same_kind else ():
                self._gradients[index] = {name: zeros(self._members[index][0].detach(), None)}
            if not self.holds(index):
                self._loaded.update([index] if identity in trained else [])
                continue
            if saved and past.same_kind:
                wanted: Mapping[str, Any] = {
                    name: form for name, form in saved.items() if name not in _GRADIENTS
                }
            elif not past.same_kind or identity not in trained:
                wanted = self._needed(index, saved)
            else:  # It had no state yet.
                wanted = {}
                self._loaded.add(index)
            self._states[index] = {name: self._tensor(index, name, *form) for name, form in wanted.items()}

    def slots(self) -> Sequence[Slot]:
        return [
            Slot(name, self._noting(index, value), index, self._moments.get(name))
            for index, state in (*enumerate(self._states), *self._gradients.items())
            for name, value in state.items()
            if isinstance(value, torch.Tensor)
        ]

    def others(self) -> Mapping[str, Cell | Opaque]:
        found: dict[str, Cell | Opaque] = {
            key: Opaque(
                functools.partial(self._settings, number),
                functools.partial(self._configure, number),
                local=True,
                backup=functools.partial(self._backup_settings, number),
            )
            for number, key in enumerate(self.groups())
        }
        # This changes nothing before `finish`.
        found["state"] = Opaque(self._plain_state, self._take_plain_state, local=True, backup=lambda: dict)
        if self._extra():
            found["extra"] = Opaque(self._extra, self._take_extra, local=True)
        return found

    def finish(self) -> Any:
        for index in self._loaded:
            parameter, state = self._members[index][0], self._states[index]
            self._optimizer.state.pop(parameter, None)
            if state:
                self._optimizer.state[parameter] = state
            if pending.is_pending(parameter):
                parameter.grad = None
            for name, gradient in self._gradients.get(index, {}).items():
                parameter.grad = gradient.to_sparse(dims) if (dims := _GRADIENTS[name]) else gradient
        return self._outer

    def _settings(self, number: int) -> dict[str, Any]:
        group = self._outer.param_groups[number]
        return {
            name: value for name, value in group.items() if not (name in _NOT_SETTINGS or callable(value))
        }

    def _configure(self, number: int, settings: dict[str, Any]) -> None:
        group = self._outer.param_groups[number]
        group.update({name: value for name, value in settings.items() if name not in _NOT_SETTINGS})

    def _backup_settings(self, number: int) -> Callable[[], None]:
        old = dict(self._outer.param_groups[number])

        def restore() -> None:
            self._outer.param_groups[number].clear()
            self._outer.param_groups[number].update(old)

        return restore

    def _extra(self) -> dict[str, Any]:
        """Return what a subclass adds to its state dict."""
        if self.partitioned or type(self._outer).state_dict is torch.optim.Optimizer.state_dict:
            return {}
        return {key: x for key, x in self._outer.state_dict().items() if key not in ("state", "param_groups")}

    def _take_extra(self, extra: dict[str, Any]) -> None:
        self._outer.load_state_dict(self._outer.state_dict() | extra)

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
        for before, index in self._positions.items():
            if before in saved and before is not None and self.holds(index):
                self._states[index].update(saved[before])
                self._loaded.add(index)
