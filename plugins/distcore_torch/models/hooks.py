"""Autograd hooks, on distributed parameters and at the end of a backward pass.

The program's own hooks on a parameter must get the gradient after averaging.
"""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch.utils.hooks import unserializable_hook

from distcore.backend import lending_line
from distcore_torch import _private, patches
from distcore_torch._private import untraced
from distcore_torch.models.gradients import is_used

_OWN = -1
"""The key of distcore's own hook in a table. PyTorch numbers the others from 0."""


@attrs.frozen(eq=False)
class _UserHook:
    """Takes the place of one of the program's hooks, so that `GradientHooks` decides when it runs."""

    hook: Callable[[Any], Any]
    key: int
    registry: Callable[[], Mapping[int, Any]]
    """The table from which the hook's handle removes it."""
    table: Callable[[], Any]

    def __call__(self, value: Any) -> Any:
        return None if _OWN in self.table() else self.run(value)

    def run(self, value: Any) -> Any:
        return self.hook(value) if self.key in self.registry() else None


class _Table(OrderedDict[int, Any]):
    """Replaces one of a tensor's tables of hooks."""

    def __init__(self, own: Callable[[Any], Any], earlier: Any, argument: Any = None) -> None:
        """With `argument`, the `earlier` table's hooks get its result in place of autograd's tensor."""
        super().__init__()
        super().__setitem__(_OWN, own)
        for key, hook in (earlier or {}).items():
            call = hook if argument is None else lambda _, hook=hook: hook(argument())
            super().__setitem__(key, _UserHook(call, key, lambda: earlier, weakref.ref(self)))

    def __setitem__(self, key: int, hook: Any) -> None:
        this: Any = weakref.ref(self)
        super().__setitem__(key, _UserHook(hook, key, this, this))

    def user_hooks(self) -> list[_UserHook]:
        return [hook for key, hook in self.items() if key != _OWN and key in hook.registry()]


class GradientHooks:
    """The only hooks that autograd runs on a distributed parameter.

    The program's hooks run at once on a gradient that arrives reduced. Otherwise they wait for the end of the
    backward pass, or, if that will average nothing, the gradient is averaged for them alone.
    """

    has_met_used: ClassVar[bool] = False
    """Whether a pass has added to a gradient that a step had used, as when ``zero_grad`` is left out."""

    def __init__(self, parameter: torch.Tensor, replaces: torch.Tensor | None = None) -> None:
        """Hooks of a parameter that this one `replaces` still get the old object: it may be a dict key."""
        self.slot: Any = None
        """The parameter's `slots.Slot`, while a reducer averages its gradient."""
        self._parameter: Callable[[], Any] = weakref.ref(parameter)
        self._is_sharded = hasattr(parameter, "settle")
        self._has_arrived = False
        self._is_due = False
        """Whether the hooks for after accumulation are to run as soon as this gradient is in."""
        before, after = _private.hook_tables(parameter if replaces is None else replaces)
        self._before = _Table(self._arrive, before)
        self._after = _Table(self._accumulated, after, None if replaces is None else lambda: replaces)
        _private.set_hook_tables(parameter, self._before, self._after)

    @staticmethod
    def of(parameter: torch.Tensor) -> "GradientHooks":
        """Return a leaf's hooks, which are installed if it has none."""
        table = _private.hook_tables(parameter)[0]
        return (
            table[_OWN].__self__ if isinstance(table, _Table) and _OWN in table else GradientHooks(parameter)
        )

    def leave_slot(self) -> None:
        """Give the hooks back to autograd, unless the parameter is sharded."""
        self.slot = None
        if not self._is_sharded:
            del self._before[_OWN], self._after[_OWN]

    @property
    def has_hooks(self) -> bool:
        """Whether the program has any."""
        return len(self._before) + len(self._after) > 2 and bool(
            self._before.user_hooks() or self._after.user_hooks()
        )

    @property
    def edits(self) -> bool:
        """Whether the program has any that get a gradient before it is accumulated."""
        return bool(self._before.user_hooks())

    def edited(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return what those hooks make of a gradient."""
        for hook in self._before.user_hooks():
            if (result := hook.run(gradient)) is not None:
                gradient = self._parameter().like(result) if self._is_sharded else result
        return gradient

    def run_post_accumulate(self) -> None:
        """Run the hooks for after accumulation."""
        for hook in self._after.user_hooks():
            hook.run(self._parameter())

    @unserializable_hook
    @untraced
    def _arrive(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        self._is_due, parameter, slot = False, self._parameter(), self.slot
        self._has_arrived = gradient is not None
        if gradient is None or parameter is None:
            return None
        if (earlier := _private.grad_of(parameter)) is not None and is_used(earlier):
            GradientHooks.has_met_used |= not _private.is_capturing()
        has_hooks, is_reduced = self.has_hooks, False
        if self._is_sharded:
            gradient, is_reduced = parameter.settle(gradient), parameter.is_reduced
        if slot is not None:
            slot.reducer.before_gradient(slot)
            if not (has_hooks or self._is_sharded):
                return None
            if not _private.is_capturing() and (not has_hooks or slot.reducer.join() is not None):
                return gradient
        if not is_reduced:
            gradient = parameter.average(gradient) if self._is_sharded else slot and slot.average(gradient)
        self._is_due = has_hooks
        return self.edited(gradient) if has_hooks else gradient

    @untraced
    def _accumulated(self, parameter: torch.Tensor) -> None:
        if self._is_due:
            self._is_due = False
            self.run_post_accumulate()
        elif self.slot is not None and self._has_arrived:
            self.slot.reducer.after_gradient(self.slot, parameter)


class _Ending:
    """Autograd calls it after a success, and drops it uncalled after a failure."""

    def __init__(self, failed: Callable[[], None], succeeded: Callable[[], None]) -> None:
        self._failed = failed
        self._succeeded = succeeded
        self._called = False

    @untraced
    def __call__(self) -> None:
        self._called = True
        self._succeeded()

    @untraced
    def __del__(self) -> None:
        if not self._called:
            self._failed()


def follow_backward(failed: Callable[[], None], succeeded: Callable[[], None] = lambda: None) -> None:
    """Call one of two functions when the running backward pass ends."""
    _private.after_backward(_Ending(failed, succeeded))


@functools.cache
def follow_gpu_thread() -> None:
    """Make a backward pass on a GPU's own thread act like one on the program's.

    Its errors name the program's line, and come only after `follow_backward` has told of the failure. That
    thread hands an error over first and drops the pass afterwards, which it has done once it has run another.
    """

    @_private.uncompiled
    def run(native: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            with lending_line():
                return native(*args, **kwargs)
        except BaseException:
            if _private.backward_id() < 0:  # A nested pass is on that thread already.
                with contextlib.suppress(RuntimeError), torch.inference_mode(False), _private.unseen():
                    leaf = torch.empty(0, device="cuda", requires_grad=True)
                    native((leaf,), (leaf.detach(),), False, False, (), True, True)
            raise

    patches.RUN_BACKWARD.install(lambda native: functools.partial(run, native))
