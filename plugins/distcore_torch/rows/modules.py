"""What happens around each call of a distributed model's modules."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distcore import ArgumentError
from distcore.tensors import totals
from distcore_torch import _private
from distcore_torch._private import BatchNorm, untraced
from distcore_torch.rows import DECLARED, arrays, compiling, history, leaves, objects, streams
from distcore_torch.rows.aligning import own
from distcore_torch.rows.batches import Batches
from distcore_torch.rows.boundary import Boundary
from distcore_torch.rows.calls import map_nested
from distcore_torch.rows.generators import CallAlignment
from distcore_torch.rows.group import RowGroup
from distcore_torch.rows.mode import mode_off, mode_on
from distcore_torch.rows.objects import map_outputs, ordinary
from distcore_torch.rows.ownership import Ownership
from distcore_torch.rows.scope import Watch, mixes_rows, note_own_rows, now
from distcore_torch.rows.tensor import Rows, rows_in
from distcore_torch.rows.total import WHOLE_NUMBERS, numbers_for_model, numbers_in
from distcore_torch.rows.verdicts import Verdicts


class ModelCalls:
    """Gives each module of one model its batches whole, or as this rank's rows if it treats each row alone.

    The outermost call also brings the batch to the model's layout, and opens a stream of random draws.
    """

    def __init__(self, group: RowGroup, batches: Batches, drops_out: bool, is_split: bool) -> None:
        """`is_split` means tensor parallelism, under which copies communicate in every call anyway."""
        self._group = group
        self._batches = batches
        self._batches_before = group.batches_split
        self._alignment = CallAlignment(batches.training, group)
        self._was_common: bool | None = None
        self._drops_out = drops_out
        self._is_split = is_split
        self._boundary = Boundary(group) if is_split and group.copies.size > 1 else None
        self._verdicts: weakref.WeakKeyDictionary[nn.Module, Verdicts] = weakref.WeakKeyDictionary()
        self._draws_for_step: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()

    @_private.uncompiled
    def __call__(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if now.local and now.in_model:
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            if (self._drops_out and not now.in_model) or any(map(_is_batch, (*args, *kwargs.values()))):
                _break_graph()
            if now.in_model or self._group.size == 1:
                return forward(*args, **kwargs)
            return compiling.call_unless_it_draws(forward, args, kwargs)
        compiler, before = (
            _private.set_compiler(None),
            (now.compiler, now.in_model, now.history, now.call),
        )
        try:
            if compiler is not None:
                now.compiler = compiler
                _private.count_as_compiled()
            return self._call(_Run(module, forward, self._group), module, args, kwargs)
        finally:
            now.compiler, now.in_model, now.history, now.call = before
            _private.set_compiler(compiler)

    def _call(self, run: "_Run", module: nn.Module, args: Any, kwargs: Any) -> Any:
        # A recomputation in the backward pass has the stream of the call that it was part of.
        is_outermost = not now.in_model and not streams.is_in_model()
        found = list(objects.search((args, kwargs)).values()) if is_outermost else rows_in((args, kwargs))
        if found and not now.local:
            history.enter(module, _in_order((args, kwargs)), found if is_outermost else ())
        now.in_model = True
        arrays.take_back(found)
        if found and not now.local:
            self._group.operands.note_scalars(numbers_for_model(args, kwargs))
        if not is_outermost:
            if not found:
                return run.as_given(args, kwargs)
            is_common = streams.mark() == streams.COMMON
            with streams.for_rows(self._group.index) if is_common else contextlib.nullcontext():
                return self._on_batches(run, module, *self._laid_out(args, kwargs, found, balance=False))
        self._group.operands.note_use()
        if found and not now.local:
            args, kwargs = self._laid_out(args, kwargs, found, balance=True)
        call = functools.partial(self._call_outermost, run, module, args, kwargs, bool(found))
        return call() if self._boundary is None else self._boundary.around(call, module, args, kwargs)

    def _call_outermost(self, run: "_Run", module: nn.Module, args: Any, kwargs: Any, has_rows: bool) -> Any:
        copies = self._group.copies if module.training or self._is_split else None
        with contextlib.ExitStack() as scopes:
            if is_whole := has_rows and not now.local:
                if module.training and torch.is_grad_enabled():
                    self._group.begin_step()
                if copies is not None:
                    scopes.enter_context(self._alignment.around())
                    if self._boundary is None and not self._group.compares_copies_later:
                        self._group.operands.compare_scalars(copies)
                stream = streams.RowStream(streams.WHOLE_BATCH, self._group.index)
            else:
                is_common = not now.local and self._has_common_input(module, args, kwargs)
                if not is_common:
                    note_own_rows()
                kind, shard = (streams.COMMON, 0) if is_common else (streams.OWN_ROWS, self._group.index)
                stream = streams.RowStream(kind, shard, copies if copies and copies.size > 1 else None)
            # A rank that skips its dropout layers must move on with the others.
            scopes.callback(lambda: stream.close(module.training and self._drops_out))
            if is_whole:
                return self._on_batches(run, module, args, kwargs)
            with self._agreeing_on_draws(module):
                return run.on_own_rows(args, kwargs) if now.local else run.as_given(args, kwargs)

    def _has_common_input(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether all ranks give the model the same ordinary tensors, such as a generator's noise.

        That is possible only in a program that shards batches. Ranks compare while they train. One rank may
        evaluate alone, so such a call is taken to be like the last that was compared.
        """
        if self._group.size == 1 or self._group.batches_split == self._batches_before:
            return False
        meets = module.training and (torch.is_grad_enabled() or _has_batch_norm(module))
        if meets and not _private.is_in_transform():
            tensors = objects.search((args, kwargs), Tensor).values()
            self._was_common = self._batches.are_common(self._group, list(tensors))
        return not totals.has_per_rank_code() if self._was_common is None else self._was_common

    def _on_batches(self, run: "_Run", module: nn.Module, args: Any, kwargs: Any) -> Any:
        batches = [] if now.local else rows_in((args, kwargs))
        versions = [_private.version(rows.part) for rows in batches]
        output = self._quickest(run, module, args, kwargs)
        for rows, before in zip(batches, versions, strict=True) if arrays.in_use else ():
            arrays.follow([rows], _private.version(rows.part) != before)  # The module may work in place.
        return output

    def _quickest(self, run: "_Run", module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._group.size == 1:
            mixes_rows()
            return self._shared(run.on_own_rows(args, kwargs))
        output = _call_declared(run, module, args, kwargs) if _is_declared(module, args) else NotImplemented
        if output is not NotImplemented:
            return output
        if module not in self._verdicts:
            self._verdicts[module] = Verdicts()
        return self._verdicts[module].call(module, run, args, kwargs)

    def _laid_out(self, args: Any, kwargs: Any, found: list[Rows], balance: bool) -> tuple[Any, Any]:
        """Move rows that were split for another plan, or that slicing has left with a few ranks."""

        def is_misplaced(rows: Rows) -> bool:
            counts = rows.owners.counts
            return rows.owners.group is not self._group or (balance and max(counts) > 1 + 2 * min(counts))

        def move(rows: Rows) -> Rows:
            owners = Ownership.even(self._group, rows.owners.size)
            if rows.owners.has_padding:
                owners = owners.padded(rows.owners.by_position() & 1 == 0)
            part = owners.take(rows.whole(asked=True), rows.row_dim)
            new = Rows.of(part.clone(), rows.row_dim, owners).with_history(rows.history)
            return moved.setdefault(id(rows), new)

        moved: dict[int, Rows] = {}
        if not any(map(is_misplaced, found)):
            return args, kwargs
        paths = [path for path, rows in objects.search((args, kwargs)).items() if is_misplaced(rows)]
        return objects.replace((args, kwargs), dict.fromkeys(paths, move), in_place=False)

    def _shared(self, output: Any) -> Any:
        if not (self._group.has_other_layouts and torch.is_grad_enabled()):
            return output
        return map_outputs(lambda t: self._group.share(ordinary(t)) if t.requires_grad else t, output)

    def _agreeing_on_draws(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """Look for draws for the step in a first call with ordinary tensors, and go on if it has any."""
        is_settled = now.compiler is not None or streams.mark() == streams.COMMON
        if not module.training or is_settled or not self._draws_for_step.get(module, True):
            return contextlib.nullcontext()
        self._draws_for_step.setdefault(module, False)
        return _DrawsForStep(self._group, lambda: self._draws_for_step.update({module: True}))


class _DrawsForStep(TorchFunctionMode):
    """Gives all ranks the first one's draw of a single number, such as LayerDrop's."""

    def __init__(self, group: RowGroup, note: Callable[[], None]) -> None:
        super().__init__()
        self._peers = group.peers
        self._note = note

    @untraced
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_draw = func in streams.FACTORIES or func is Tensor.uniform_
        if is_draw and result.shape in ((), (1,)) and self._peers.size > 1:
            self._note()
            result.copy_(self._peers.fastest([result]).broadcast([result], 0)[0])
        return result


class _Run:
    """The ways to run one module's ``forward``."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], group: RowGroup) -> None:
        self._module = module
        self._is_outermost = not now.in_model
        self._forward = forward
        self.group = group

    def as_given(self, args: Any, kwargs: Any) -> Any:
        """With arguments that hold no batch."""
        if streams.mark() == streams.WHOLE_BATCH:
            with mode_on():
                return self._forward(*args, **kwargs)
        return compiling.call(self._module, self._forward, args, kwargs, self._is_outermost)

    def on_whole_batches(self, args: Any, kwargs: Any, watch: Watch | None) -> Any:
        before, now.watch = now.watch, watch
        try:
            if watch is not None:  # Copies, which show whether the module keeps its arguments.
                args, kwargs = _each_argument(_copy, args, kwargs)
            with mode_on():
                return self._forward(*args, **kwargs)
        finally:
            now.watch = before

    def on_own_rows(self, args: Any, kwargs: Any) -> Any:
        """Batches in mutable containers stay there, and stand for their parts."""
        before = now.watch, now.local
        try:
            with mode_off():
                if not now.local:
                    shares = {count for rows in rows_in((args, kwargs)) for count in rows.owners.counts}
                    map_nested(functools.partial(self._adopt, shares), (args, kwargs))
                args, kwargs = _each_argument(lambda rows: rows.part, args, kwargs)
                now.watch, now.local = None, True
                return compiling.call(self._module, self._forward, args, kwargs, self._is_outermost)
        finally:
            now.watch, now.local = before

    def _adopt(self, shares: set[int], value: Any) -> None:
        if isinstance(value, Tensor) and type(value) is not Rows:
            leaves.adopt(value, self.group)
            if shares.isdisjoint(value.shape):  # Otherwise it may have some rank's own rows.
                self.group.operands.check(value)


def _copy(rows: Rows) -> Rows:
    return Rows.of(rows.part, rows.row_dim, rows.owners).with_history(rows.history)


def _in_order(value: Any) -> list[Rows]:
    """Return the batches in plain containers. A dict that was filled from a set has no common order."""
    if type(value) is dict:
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list):
        return [rows for each in value if type(each) not in objects.PRIMITIVE for rows in _in_order(each)]
    return [value] if type(value) is Rows else []


def _each_argument(function: Callable[[Rows], Any], args: Any, kwargs: Any) -> Any:
    """Apply a function once to each batch that is an argument, or in a tuple that is."""
    apply = functools.partial(_apply_once, function, {})
    return apply(args), {name: apply(value) for name, value in kwargs.items()}


def _apply_once(function: Callable[[Rows], Any], done: dict[int, Any], value: Any) -> Any:
    if type(value) is Rows:
        return done[id(value)] if id(value) in done else done.setdefault(id(value), function(value))
    return tuple(_apply_once(function, done, each) for each in value) if type(value) is tuple else value


def _has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(each, BatchNorm) and each.training for each in module.modules())


def _is_batch(value: Any) -> bool:
    return isinstance(value, Rows)


@untraced
def _break_graph() -> None:
    """Have torch.compile leave the call of the model to Python."""


def _is_declared(module: nn.Module, args: Any) -> bool:
    """The experts of transformers sort all tokens by expert, which mixes no values but looks as if it did."""
    if hasattr(type(module), "_apply_gate") and type(module).__module__.startswith("transformers."):
        return len(args) == 3 and all(map(_is_batch, args)) and 0 not in args[0].owners.counts
    return DECLARED in vars(module)


def _call_declared(run: _Run, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not (found := rows_in((args, kwargs))):
        return NotImplemented
    lead, owners = found[0], found[0].owners
    if DECLARED in vars(module):  # It may keep a loss of its own rows, and no call shows what a flag does.
        note_own_rows()
        run.group.operands.note_scalars(numbers_in(args, kwargs, WHOLE_NUMBERS))

    def aligned(rows: Rows) -> Rows:
        is_alike = rows.owners.size == owners.size
        return lead.like(own(rows, rows.row_dim, owners), rows.row_dim) if is_alike else rows

    def wrap(value: Any) -> Any:
        if not isinstance(value, Tensor) or type(value) is Rows:
            return value
        for dim in (lead.row_dim, 0):
            if dim < value.ndim and value.shape[dim] == owners.count:
                return Rows.of(value, dim, owners)
        raise ArgumentError(
            f"{type(module).__name__} is declared row-wise, but returns shape {tuple(value.shape)} for "
            f"{owners.count} rows. Declare only the modules within it that return a result for each row."
        )

    return map_outputs(wrap, run.on_own_rows(*_each_argument(aligned, args, kwargs)))
