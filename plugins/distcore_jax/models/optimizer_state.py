"""Optax's state in checkpoints, bare or inside an `nnx.Optimizer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from distcore.backend.checkpoints import Cell, Moment, Opaque, OptimizerState, Slot
from distcore_jax.models import trees
from distcore_jax.models.structure import is_nnx
from distcore_jax.models.trees import Entry, Path
from distcore_jax.models.update_rules import rules_of

_MOMENTS: dict[tuple[str, str], Moment] = {
    ("ScaleByAdamState", "mu"): "first",
    ("ScaleByAdamState", "nu"): "second",
    # Its maximum is taken after the bias correction, unlike PyTorch's and Keras's, and so has no match.
    ("ScaleByAmsgradState", "mu"): "first",
    ("ScaleByAmsgradState", "nu"): "second",
    ("TraceState", "trace"): "momentum",
}
_UNLIKE = {("ScaleByAdamState", "nu"): ("Adamax", "Yogi"), ("TraceState", "trace"): ("LARS",)}
"""The update rules under which a field holds something else."""
_SHARED = [state for state, _ in _UNLIKE]
_COUNTERS = ("ScaleByAdamState", "ScaleByAmsgradState", "ScaleByScheduleState", "WrappedScheduleState")
_INJECTED = ("InjectHyperparamsState", "InjectStatefulHyperparamsState")


def is_optimizer(node: Any) -> bool:
    """Whether this is an `nnx.Optimizer`, the state of a transformation, or a chain of such states."""
    if is_nnx(node, "Optimizer") or _is_state(node):
        return True
    return type(node) is tuple and bool(node) and all(map(is_optimizer, node))


def _is_state(node: Any) -> bool:
    is_optax = type(node).__module__.partition(".")[0] == "optax"
    return is_optax and isinstance(node, tuple) and not callable(getattr(node, "init", None))


class OptaxState(OptimizerState):
    """Optax's state mirrors the parameters, so a slot's parameter is known by the end of its path."""

    kind = "optax"

    def __init__(self, node: Any, open_leaf: Callable[[Any], Any]) -> None:
        self._node = node
        self._loaded: dict[Path, Any] = {}
        self._slots: list[Slot] = []
        self._others: dict[str, Cell | Opaque] = {}
        entries = trees.entries(node)
        states = {type(owner).__name__ for entry in entries for owner in entry.owners if _is_state(owner)}
        rules = rules_of(node, not states.isdisjoint(_INJECTED)) if not states.isdisjoint(_SHARED) else set()
        self._moments = {
            key: moment for key, moment in _MOMENTS.items() if rules.isdisjoint(_UNLIKE.get(key, ()))
        }
        if "ScaleByAdamState" in states and len(rules := rules - {"LARS"}) == 1:
            self.rule = min(rules)
        for entry in entries:
            if not trees.is_transformation(entry.leaf):
                self._add(entry, self._noting(entry, open_leaf(entry.leaf)))

    def slots(self) -> Sequence[Slot]:
        return self._slots

    def others(self) -> Mapping[str, Cell | Opaque]:
        return self._others

    def finish(self) -> Any:
        return trees.replace(self._node, lambda entry: self._loaded.get(entry.path, entry.leaf))

    def _noting(self, entry: Entry, opened: Any) -> Cell | Opaque:
        path = entry.path
        if not isinstance(opened, Cell):
            opened = Opaque(lambda: entry.leaf, lambda value: value)
        put = opened.put
        return attrs.evolve(opened, put=lambda value: self._loaded.setdefault(path, put(value)))

    def _add(self, entry: Entry, cell: Cell | Opaque) -> None:
        name = ".".join(entry.path)
        depth = max((i for i, owner in enumerate(entry.owners) if _is_state(owner)), default=None)
        if depth is None or isinstance(cell, Opaque):
            if name == "step" and isinstance(cell, Cell):
                self._slots.append(Slot(name, cell, moment="steps"))
            else:
                self._others[name] = attrs.evolve(cell, local=True)
            return
        state, field, rest = type(entry.owners[depth]).__name__, entry.path[depth], entry.path[depth + 1 :]
        moment = self._moments.get((state, field))
        if field == "count" and state in (*_COUNTERS, *_INJECTED):
            self._slots.append(Slot(name, cell, moment="steps", schedules="Schedule" in state))
        elif state in _INJECTED or not (moment or rest or entry.value.ndim):
            self._others[name] = attrs.evolve(cell, local=True)
        else:
            self._slots.append(Slot(".".join(entry.path[: depth + 1]), cell, ".".join(rest), moment))
