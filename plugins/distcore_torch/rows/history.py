"""A checksum of the operations that led to a batch or a total, which ranks compare when they exchange it.

It shows a branch or a loop that went another way on one rank. What a rank computes only for its log leads to
no exchange, and so does not count.

A module's call counts its operations from its own arguments on. So a watched call shows what all later ones
of its kind add, although those run unseen on ordinary tensors.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash
from torch import Tensor
from torch.nn import Parameter

from distcore.backend import is_user_code
from distcore_torch.models.slots import SLOTS
from distcore_torch.rows.scope import now

_KEEPING_VALUES = frozenset(
    """to cuda cpu pin_memory contiguous clone detach detach_ requires_grad_ as_tensor asarray new_tensor
    numpy tolist __array__ __reduce_ex__""".split()  # noqa: SIM905
)
"""Ranks may differ in whether they call these, and in the number of the device that they give them."""
_FORWARDING = {"torch.overrides", "torch._tensor", "torch.functional", "torch.nn.functional"} | {
    f"distcore_torch.rows.{name}" for name in ("tensor", "total", "mode", "streams", "batches")
}
_is_user_code = functools.cache(is_user_code)
_UNKNOWN = -1
"""The steps of what a module has got in another way than as an argument."""


class History(NamedTuple):
    """`steps` is a checksum of the operations within `call`."""

    steps: int
    call: "Call"


class Call:
    """One call of a module, in which the steps of each batch that it was given are that batch's position."""

    def __init__(self, outer: "Call | None" = None, given: Sequence[int] = (), entry: int = 0) -> None:
        """`given` has those batches' steps in the `outer` call, and `entry` is what this adds to all."""
        self._outer, self._given, self._entry = outer, given, entry
        self.outermost: Call = outer.outermost if outer and outer._outer else self

    def steps_of(self, history: History) -> int:
        """Return a checksum of what this call, and those that it made, have done to a value."""
        steps, call = history
        while call is not self and call._outer is not None:
            steps, call = hash((call._entry, steps)), call._outer
        if call is self or self._outer is None:
            return steps
        steps = self._outer.steps_of(history)
        return self._given.index(steps) if steps in self._given else _UNKNOWN

    def history_of(self, steps: int) -> History:
        """Undo `steps_of`."""
        if self._outer is not None and 0 <= steps < len(self._given):
            return self._outer.history_of(self._given[steps])
        return History(steps, self)


PROGRAM = Call()
"""Stands for the code outside all modules."""
NONE = History(0, PROGRAM)


def current_call() -> Call:
    """Return that of the innermost module that is running with a batch."""
    return now.call or PROGRAM


def enter(module: Any, given: Iterable[Any], others: Iterable[Any]) -> None:
    """Begin a module's call. `given` has batches in an order that all ranks share, and `others` in any."""
    outer = current_call()
    known, rest = ([outer.steps_of(rows.history) for rows in each] for each in (given, others))
    now.call = Call(outer, known, hash((_of_text(type(module).__name__), *known, *sorted(rest))))
    now.history = History(_UNKNOWN, now.call)


@contextlib.contextmanager
def as_at_the_models_call() -> Iterator[None]:
    """Return the scope of an exchange that some ranks may make in a call on ordinary tensors."""
    before = now.history
    if now.call is not None:
        now.history = History(_UNKNOWN, now.call.outermost)
    try:
        yield
    finally:
        now.history = before


def is_step(func: Any) -> bool:
    """Whether all ranks must make this call with the same integers. distcore's own pick a rank's part."""
    if getattr(func, "__name__", "") in _KEEPING_VALUES:
        return False
    if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
        return False
    frame = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")) in _FORWARDING and frame.f_back:
        frame = frame.f_back
    return not module.startswith(("distcore.", "distcore_torch.")) or _is_user_code(frame.f_code.co_filename)


def after(code: Any, inputs: Iterable[Any], weights: Iterable[Any] = ()) -> History:
    """Return the history of a function's result, given its batches, totals and strings, and other values."""
    call = current_call()
    known = (_of_text(each) if type(each) is str else call.steps_of(each.history) for each in inputs)
    names = filter(None, map(_of_parameter, weights))
    return History(hash((_of_text(getattr(code, "__name__", "")), *known, *names)), call)


def of_first(inputs: Iterable[Any]) -> History:
    """Return that of a call which is no step."""
    first, call = next((each.history for each in inputs if type(each) is not str), NONE), current_call()
    return call.history_of(call.steps_of(first))


def _of_parameter(value: Any) -> int:
    """Return a number that tells a distributed parameter from the others, and 0 for anything else."""
    if not isinstance(value, Tensor):
        return 0
    parameter = vars(value).get("parameter", value)  # A running model gets a sharded one gathered.
    if (stored := vars(parameter).get("stored")) is not None:
        return _of_text(stored.path)
    return SLOTS[value].number if type(value) is Parameter and value in SLOTS else 0


@functools.lru_cache(4096)
def _of_text(text: str) -> int:
    """Python's own hash of a string differs between processes."""
    return xxhash.xxh32_intdigest(text.encode(errors="replace"))
