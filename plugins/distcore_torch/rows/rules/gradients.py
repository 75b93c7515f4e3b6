"""Every way in which a program sees a gradient of a batch, or gives one. It gets and gives the true one.

`distcore_torch.rows.group` says how that differs from what a rank's backward pass carries.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distcore_torch._private import untraced
from distcore_torch.rows import leaves, writes
from distcore_torch.rows.aligning import own
from distcore_torch.rows.calls import RULES, TOTAL_RULES, found_in, rule
from distcore_torch.rows.group import RowGroup
from distcore_torch.rows.guards import is_bookkeeping
from distcore_torch.rows.ownership import Ownership
from distcore_torch.rows.scope import mixes_rows, now
from distcore_torch.rows.tensor import Rows, part_of, rows_in
from distcore_torch.rows.total import Total, as_total, ordinary

Place = tuple[int, Ownership] | None
"""Where a tensor has its rows, without the tensor. None stands for one that every rank has whole."""


def place_of(value: Any) -> Place:
    return (value.row_dim, value.owners) if type(value) is Rows else None


def shown(gradient: Tensor | None, place: Place) -> Any:
    """Return the true gradient of a batch, given what this rank's backward pass carries."""
    if gradient is None or place is None:
        return gradient
    return Rows.of(gradient / place[1].group.size, *place)


def carried(gradient: Any, place: Place) -> Any:
    """Undo `shown`."""
    if gradient is None:
        return None
    if place is not None:
        return own(gradient, *place) * place[1].group.size
    whole = gradient.whole() if type(gradient) is Rows else gradient
    return ordinary(whole) if type(whole) is Total else whole


@rule("requires_grad_", Tensor)
def _require_gradient(func: Any, x: Rows, /, *args: Any, **kwargs: Any) -> Any:
    mixes_rows()
    func(x.part, *args, **kwargs)
    leaves.scale_gradient(x.part, x.owners.group)
    return x if func is Tensor.requires_grad_ else None


RULES[Tensor.requires_grad.__set__] = _require_gradient


@rule("grad", Tensor)
def _gradient(func: Any, x: Rows) -> Any:
    mixes_rows()
    if (gradient := getattr(x.part, "retained", None) if x.part.grad_fn else x.part.grad) is None:
        return None
    return x.like(gradient)


def _set_gradient(func: Any, x: Any, gradient: Any) -> None:
    mixes_rows()
    if type(x) is Rows:
        x.part.grad = None if gradient is None else own(gradient, x.row_dim, x.owners)
    else:
        x.grad = gradient.whole()


RULES[Tensor.grad.__set__] = _set_gradient


@rule("retain_grad", Tensor)
def _retain(func: Any, x: Rows) -> None:
    mixes_rows()
    part, size = weakref.ref(x.part), x.owners.group.size

    def keep(gradient: Tensor) -> None:
        if (kept := part()) is not None:
            kept.retained = gradient / size + (0 if kept.retained is None else kept.retained)

    if not x.part.is_leaf and not hasattr(x.part, "retained"):
        x.part.retained = None
        x.part.register_hook(keep)


@rule("register_hook", Tensor)
def _register_hook(func: Any, x: Rows, hook: Callable[[Tensor], Any]) -> Any:
    if is_bookkeeping(hook):
        return func(x.part, hook)
    mixes_rows()
    dim, owners = place = x.row_dim, x.owners
    is_true = x.part in leaves.REDUCED

    @untraced
    def on_rows(gradient: Tensor) -> Tensor | None:
        if is_true:
            return own(hook(Rows.of(gradient, dim, owners)), dim, owners)
        return carried(hook(shown(gradient, place)), place)

    return func(x.part, on_rows)


@contextlib.contextmanager
def _as_ordinary(*values: Any) -> Iterator[None]:
    """Hide the marks, and nothing else: code that the backward pass runs must still see batches."""
    marked = found_in(values, (Total,), [])
    for tensor in marked:
        tensor.__class__ = Tensor
    try:
        yield
    finally:
        for tensor in marked:
            tensor.__class__ = Total


def _listed(values: Any, length: int) -> list[Any]:
    return list(values) if isinstance(values, Sequence) else [values] * length if values is None else [values]


def _seeds(outputs: Any, gradients: Any) -> tuple[list[Any], list[Any]]:
    """Return what a backward pass starts from on this rank."""
    mixes_rows()
    outputs = _listed(outputs, 1)
    gradients = _listed(gradients, len(outputs))
    for i, (output, gradient) in enumerate(zip(outputs, gradients, strict=True)):
        if type(output) is Rows and gradient is None:
            if output.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            gradient = torch.ones_like(output)
        gradients[i] = carried(gradient, place_of(output))
    return list(map(part_of, outputs)), gradients


@rule("backward", torch.autograd)
@rule("backward", torch.autograd, table=TOTAL_RULES)
def _backward(func: Any, tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    outputs, gradients = _seeds(tensors, grad_tensors)
    if (group := RowGroup.latest) is not None and not (group.is_closed or now.local):
        group.operands.note_pass()
        for loss in found_in(outputs, (Total,), []):
            group.operands.note_history(loss.history)
    if options.get("inputs") is not None:
        options["inputs"] = list(map(part_of, _listed(options["inputs"], 1)))
    with _as_ordinary(outputs, options), writes.only_reading():
        func(outputs, gradients, **options)


@rule("backward", Tensor)
@rule("backward", Tensor, table=TOTAL_RULES)
def _backward_of(func: Any, tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    _backward(torch.autograd.backward, tensor, gradient, **options)


@rule("grad", torch.autograd)
@rule("grad", torch.autograd, table=TOTAL_RULES)
def _grad(func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    if now.local:
        with _as_ordinary(outputs, inputs):
            return func(outputs, inputs, grad_outputs, **options)
    batches = rows_in((outputs, inputs))
    if options.get("is_grads_batched") and batches:
        stacked = zip(*(each.unbind(0) for each in _listed(grad_outputs, 1)), strict=True)
        options |= {"is_grads_batched": False, "retain_graph": True}
        each = [_grad(func, outputs, inputs, list(seeds), **options) for seeds in stacked]
        return tuple(None if column[0] is None else torch.stack(column) for column in zip(*each, strict=True))
    group = batches[0].owners.group if batches else RowGroup.latest
    outputs, seeds = _seeds(outputs, grad_outputs)
    sources = list(map(part_of, inputs))
    with _as_ordinary(outputs, sources):
        gradients = func(outputs, sources, seeds, **options)

    def true(source: Any, gradient: Any) -> Any:
        if gradient is None:
            return None
        if type(source) is Rows:
            return (
                source.like(gradient) if source.part in leaves.REDUCED else shown(gradient, place_of(source))
            )
        if hasattr(source, "passed_on"):  # It is sharded. Only a leaf has a hook that reduces its gradient.
            return source.passed_on(gradient)
        if group is None or group.is_closed or group.peers.ops.is_global(source):
            return gradient
        return as_total(group.mean(gradient))

    with torch.set_grad_enabled(bool(options.get("create_graph"))):
        return tuple(map(true, inputs, gradients))
