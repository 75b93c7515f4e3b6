"""Which of Optax's update rules a state belongs to.

Adamax and Yogi keep their state in Adam's class, and LARS in that of SGD's momentum, so the state does not
say. An `nnx.Optimizer` has its transformation. For a bare state, it is one of those that the program holds.
"""

import functools
import gc
import sys
import types
from collections.abc import Iterable
from typing import Any

_RULES = {
    "scale_by_adam": "Adam",
    "scale_by_adamax": "Adamax",
    "scale_by_yogi": "Yogi",
    "scale_by_trust_ratio": "LARS",
}
"""By the function that makes the transformation."""
_MAKERS = {
    **dict.fromkeys(["adam", "adamw"], "Adam"),
    **dict.fromkeys(["adamax", "adamaxw"], "Adamax"),
    "yogi": "Yogi",
    "lars": "LARS",
}
"""`inject_hyperparams` holds one of these, and makes the transformation at each step."""
_HOLDERS = (types.CellType, types.MethodType, functools.partial, tuple, list, dict)


def rules_of(node: Any, is_injected: bool) -> set[str]:
    """Return the rules that may update an optimizer's state."""
    if found := _rules_in([getattr(node, "tx", None)]):
        return found
    optax = sys.modules["optax"]
    used = [name for name in _RULES if _references(getattr(optax, name)) > _references(_never_called)]
    # Searching the heap is slow, so it is left for programs that have more than Adam.
    doubtful = [_update_code(getattr(optax, name)) for name in used if name != "scale_by_adam"]
    if is_injected:
        doubtful.append(_update_code(optax.inject_hyperparams))
    alive = [each for each in gc.get_referrers(*doubtful) if callable(each)] if doubtful else []
    return _rules_in(alive) | ({"Adam"} if "scale_by_adam" in used else set())


def _rules_in(roots: Iterable[Any]) -> set[str]:
    found, seen, waiting = set(), set(), list(roots)
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, types.FunctionType):
            if each.__code__.co_filename.startswith(sys.modules["optax"].__path__[0]):
                name = each.__code__.co_qualname
                found.add(_MAKERS.get(name) or _RULES.get(name.partition(".")[0]))
            waiting += each.__closure__ or ()
        elif isinstance(each, _HOLDERS):
            waiting += gc.get_referents(each)
        elif callable(getattr(each, "init", None)) and not isinstance(each, type | types.ModuleType):
            waiting += getattr(each, "__dict__", {}).values()
    return set(filter(None, found))


def _update_code(maker: Any) -> Any:
    """Return the code of the update function that a function of Optax makes."""
    codes = [maker.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return next(code for code in codes if code.co_name == "update_fn")


def _references(maker: Any) -> int:
    """Each update function that is alive refers to its code."""
    return sys.getrefcount(_update_code(maker))


def _never_called() -> Any:
    def update_fn() -> None:
        pass

    return update_fn
