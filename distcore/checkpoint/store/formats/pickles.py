"""Reading a pickle as data. Nothing that it names is imported, called or built.

`pickle.Unpickler` can be kept from importing, but a file can still crash it or make it take all memory.
"""

import io
import pickletools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from distcore.checkpoint.store.problems import Invalid

_MAX_KEY_PARTS = 64


class Name(NamedTuple):
    """A class, function or constant of a module."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@attrs.define(eq=False, repr=False)
class PickledCall:
    """The object that a call would return, and what the pickle goes on to put into it."""

    function: Any
    arguments: tuple[Any, ...]
    is_instance: bool = False
    """Whether the function is a class, of which a blank instance would be made."""
    state: Any = None
    items: dict[Any, Any] = attrs.field(factory=dict)
    elements: list[Any] = attrs.field(factory=list)

    @property
    def name(self) -> str:
        return str(self.function) if type(self.function) is Name else "an unnamed function"

    def __repr__(self) -> str:
        return f"{self.name:.200}(...)"


_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_EMPTY: dict[str, Callable[[], Any]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": lambda: PickledCall(Name("builtins", "set"), ()),
}
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def parse(stream: io.BytesIO, persistent: Callable[[Any], Any] | None = None) -> Any:
    """Return the next pickle in a stream. `persistent` gives what each persistent id stands for."""
    machine = _Machine(persistent)
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise Invalid(f"its pickle is incomplete or broken ({str(error)[:100]!r})") from None


class _Machine:
    def __init__(self, persistent: Callable[[Any], Any] | None) -> None:
        self.stack: list[Any] = []
        self._below: list[list[Any]] = []
        """The stacks under each mark."""
        self._memo: dict[int, Any] = {}
        self._persistent = persistent

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case _ if opcode in _LITERALS:
                stack.append(bytes(argument) if type(argument) is bytearray else argument)
            case _ if opcode in _EMPTY:
                stack.append(_EMPTY[opcode]())
            case "MARK":
                self._below.append(stack)
                self.stack = []
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[-1]))))
            case "TUPLE" | "LIST" | "DICT" | "FROZENSET":
                value = _container(opcode, self._marked())
                self.stack.append(value)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                new = self._pop(1) if opcode == "APPEND" else self._marked()
                target = self.stack[-1]
                (target if type(target) is list else target.elements).extend(new)
            case "SETITEM" | "SETITEMS":
                new = self._pop(2) if opcode == "SETITEM" else self._marked()
                target = self.stack[-1]
                (target if type(target) is dict else target.items).update(as_dict(new))
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = argument.split(" ", 1) if opcode == "GLOBAL" else self._pop(2)
                if type(module) is not str or type(name) is not str:
                    raise TypeError("a name is not text")
                stack.append(Name(_OLD_MODULES.get(module, module), name))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._pop(3 if opcode == "NEWOBJ_EX" else 2)
                if type(arguments) is not tuple:
                    raise TypeError("arguments are not a tuple")
                stack.append(PickledCall(function, arguments, opcode != "REDUCE"))
            case "BUILD":
                state = stack.pop()
                if type(stack[-1]) is not PickledCall:
                    raise TypeError("a state belongs to no object")
                stack[-1].state = state
            case "BINPERSID" if self._persistent:
                stack.append(self._persistent(stack.pop()))
            case "POP_MARK":
                self._marked()
            case "POP":
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise Invalid(f"its pickle has the instruction {opcode}, which no saved weights need")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        found, self.stack = self.stack, self._below.pop()
        return found


def _container(opcode: str, parts: list[Any]) -> Any:
    if opcode == "FROZENSET":
        return PickledCall(Name("builtins", "frozenset"), (parts,))
    return as_dict(parts) if opcode == "DICT" else tuple(parts) if opcode == "TUPLE" else parts


def as_dict(flat: list[Any]) -> dict[Any, Any]:
    """Return the dict of alternating keys and values."""
    for key in flat[::2]:
        if type(key) is tuple:  # Hashing a deep tuple overflows the stack, and a wide one may never end.
            parts = [key]
            for part in parts:
                parts += part[: _MAX_KEY_PARTS + 1] if type(part) is tuple else ()
                if len(parts) > _MAX_KEY_PARTS:
                    raise Invalid(f"a key in its pickle has more than {_MAX_KEY_PARTS} parts")
    return dict(zip(flat[::2], flat[1::2], strict=True))
