"""The random generators of Python and NumPy, as checkpoints see them."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from distcore.backend.alignment import Alignment
from distcore.backend.checkpoints import Opaque


def open_generator(node: Any) -> Opaque | None:
    """Describe a generator, or the module `random` or `numpy.random`. Return None for anything else."""
    if node is random or (isinstance(node, random.Random) and not isinstance(node, random.SystemRandom)):
        return _generator(node, "random.Random", node.getstate, lambda new: node.setstate(new[:3]))
    if node is np.random or isinstance(node, np.random.RandomState):
        kind = f"numpy.RandomState({node.get_state(legacy=False)['bit_generator']})"
        return _generator(node, kind, lambda: _listed(node.get_state(legacy=False)), node.set_state)
    bits: Any = node.bit_generator if isinstance(node, np.random.Generator) else node
    if isinstance(bits, np.random.BitGenerator):
        kind = f"numpy.{type(bits).__name__}"
        return _generator(node, kind, lambda: _listed(bits.state), lambda new: setattr(bits, "state", new))
    return None


def global_generators(framework: Mapping[str, Opaque], *, stand_ins: bool = True) -> dict[str, Opaque]:
    """Return the generators that unseeded calls draw from: Python's, NumPy's and a framework's.

    With `stand_ins`, Python's state also has what seeds the loop's draws while a thread reads ahead.
    """
    own: dict[str, Any] = {"python": open_generator(random), "numpy": open_generator(np.random)}
    if stand_ins:
        own["python"] = _generator(random, "random.Random", _with_stand_ins, _put_with_stand_ins)
    return own | dict(framework)


def _with_stand_ins() -> tuple[Any, ...]:
    return (*random.getstate(), Alignment.stand_ins_made)


def _put_with_stand_ins(state: tuple[Any, ...]) -> None:
    random.setstate(state[:3])
    Alignment.stand_ins_made = state[3] if len(state) > 3 else 0


def _generator(node: Any, kind: str, get: Any, put: Any) -> Opaque:
    def restore(state: Any) -> Any:
        put(state)
        return node

    return Opaque(get, restore, kind, random=True)


def _listed(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
