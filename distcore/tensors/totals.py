"""Python numbers that remember that they describe the whole batch.

A program written for DistributedDataParallel adds its ranks' counts and losses up. Here each rank has the
whole batch's already, so the collectives refuse to sum these numbers. In all else they are plain numbers.
"""

import sys
from collections.abc import Callable
from typing import Any

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class TotalNumber:
    """Arithmetic keeps the mark. Copies, pickles and YAML files get a plain number."""

    __slots__ = ()
    plain: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.plain, (self.plain(self),)


class TotalInt(TotalNumber, int):
    __slots__ = ()
    plain = int


class TotalFloat(TotalNumber, float):
    __slots__ = ()
    plain = float


_KINDS: dict[type, type] = {int: TotalInt, float: TotalFloat}


def marked(value: Any) -> Any:
    """Return a number, or lists of them, as the whole batch's. Anything else is returned as it is."""
    if type(value) is list:
        return list(map(marked, value))
    kind = _KINDS.get(type(value))
    return value if kind is None else kind(value)


def unmarked(value: Any) -> Any:
    """Return a marked number as a plain one, and anything else as it is."""
    return value.plain(value) if isinstance(value, TotalNumber) else value


def teach_yaml() -> None:
    """Let PyYAML, if the program has imported it, write these numbers. It looks for exact types."""
    if (representer := sys.modules.get("yaml.representer")) is not None:
        for name in ("yaml.representer", "yaml.dumper", "yaml.cyaml"):
            for kind in vars(sys.modules.get(name, representer)).values():
                if isinstance(kind, type) and issubclass(kind, representer.SafeRepresenter):
                    kind.add_multi_representer(TotalNumber, _represent)  # type: ignore[attr-defined]


def _represent(dumper: Any, value: TotalNumber) -> Any:
    return dumper.represent_data(unmarked(value))


def _keeping_mark(name: str) -> Callable[..., Any]:
    def method(self: TotalNumber, *others: Any) -> Any:
        value = unmarked(self)
        if type(value) is int and others and isinstance(others[0], float):
            value = float(value)
        return marked(getattr(value, name)(*map(unmarked, others)))

    return method


for _kind in _KINDS.values():
    for _name in (*ARITHMETIC, *(f"r{name}" for name in ARITHMETIC), "neg", "pos", "abs", "round"):
        setattr(_kind, f"__{_name}__", _keeping_mark(f"__{_name}__"))
