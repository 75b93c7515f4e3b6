"""Checking that the ranks which split a model by tensor parallelism give it the same values.

Each computes a part of every layer, so inputs or gradients that differ would be mixed. Whatever the program
does around the model reaches it as one of the two, and what its modules do shows in the inputs of its split
layers. A training step compares all that in one exchange, when its backward pass ends. If the
batch is split too, the exchange that ends the step carries it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from distcore.backend import calling_line
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.models.hooks import follow_backward
from distcore_torch.rows import objects, operands, scalars
from distcore_torch.rows.group import RowGroup
from distcore_torch.rows.operands import Operand
from distcore_torch.rows.scope import now
from distcore_torch.rows.tensor import part_of
from distcore_torch.rows.total import numbers_for_model
from distcore_torch.transport.checks import fingerprint

_LARGE, _RUN = 1 << 16, 256
_DIFFERS = (
    " differs between the ranks that split the model's layers. They compute one answer together, so %s must "
    "be the same on all of them. Seed their source alike, or pass them through rt.broadcast."
)
_INPUT = "An input of shape {shape} of the model that is called at {line}" + _DIFFERS % "its arguments"
_INSIDE = "An activation in the model that is called at {line}" + _DIFFERS % "the values that its modules use"
_GRADIENT = "The gradient for the model that is called at {line}" + _DIFFERS % "the values in the loss"


class Boundary:
    """What has entered and left one model since its ranks last compared that."""

    def __init__(self, group: RowGroup) -> None:
        self._group = group
        self._waiting: dict[str, list[Operand]] = {_INPUT: [], _INSIDE: [], _GRADIENT: []}
        self._may_differ = False
        """Whether a gradient may come from rows that lie in another way. Copies then average it."""
        self._is_training = False
        """Whether a backward pass has followed the last call."""
        self._is_narrow = False
        """Whether its layers computed in half precision."""

    def around(self, call: Callable[[], Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """Make a call, and compare its values at once unless a backward pass is about to follow."""
        line, named = calling_line(), sorted(kwargs.items())
        for tensor in objects.search((args, named), Tensor).values():
            self._note(_INPUT, part_of(tensor), line)
        self._group.operands.note_scalars(numbers_for_model(args, kwargs), among=self._group.copies)
        sums: list[Tensor] = []
        before, now.on_split = now.on_split, functools.partial(_add_sums, sums, WeakIdKeyDictionary())
        try:
            output = call()
        finally:
            now.on_split = before
        if sums:
            self._is_narrow = any(each.itemsize <= 2 for each in sums)
            with _private.unseen():
                self._note(_INSIDE, torch.cat([each.float() for each in sums]), line, sums[0].itemsize)
        output = output if _private.is_in_transform() else self._followed(output, line)
        was_training, self._is_training = self._is_training, False
        if not (was_training and module.training and torch.is_grad_enabled()):
            self._compare()
        return output

    def _followed(self, output: Any, line: str) -> Any:
        """Return a call's output, and have its gradients compared."""
        if _private.backward_id() < 0:  # A recomputation gathers nothing.
            output = objects.map_outputs(objects.ordinary, output)
        uses = self._group.operands.uses_elsewhere()

        @untraced
        def note(gradient: Tensor | None) -> None:
            self._may_differ |= uses != self._group.operands.uses_elsewhere()
            self._note(_GRADIENT, gradient, line)
            self._is_training = True
            # Queued a second time, it comes after the exchange that ends the step.
            follow_backward(self.take, functools.partial(follow_backward, self.take, self._end_backward))

        def follow(tensor: Tensor) -> Tensor:
            with _private.unseen():
                if operands.may_differ(part := part_of(tensor)):
                    if part.numel() == 1:  # The gradient of a loss says nothing about its value.
                        self._note(_INSIDE, part, line)
                    if part.grad_fn is not None:
                        part.register_hook(note)
            return tensor

        return objects.map_outputs(follow, output)

    def _note(self, problem: str, tensor: Any, line: str, itemsize: int = 0) -> None:
        with _private.unseen():
            if operands.may_differ(tensor):
                # A GPU may add in another order on each rank, and round products to ten bits.
                is_narrow = (itemsize or tensor.itemsize) <= 2 or (self._is_narrow and not tensor.is_cpu)
                tolerance = 5e-2 if is_narrow else 1e-4 if tensor.is_cpu else 3e-3
                summary = fingerprint(_shortened(tensor.detach()), tolerance)
                self._waiting[problem].append(Operand(tuple(tensor.shape), summary, line))
                self._group.boundaries[self] = None

    @untraced
    def _end_backward(self) -> None:
        if self._waiting[_GRADIENT]:
            self._compare()

    def checksum(self) -> int:
        """Return that of what waits to be compared."""
        return hash(tuple(map(operands.checksum, self._waiting.values())))

    def take(self) -> Any:
        """Return what waits to be compared, and forget it."""
        self._group.boundaries.pop(self, None)
        taken = self._waiting, self._may_differ
        self._waiting, self._may_differ = {problem: [] for problem in self._waiting}, False
        return taken

    def _compare(self) -> None:
        copies = self._group.copies
        if self._group.is_closed or not copies.can_compare:
            return
        waiting, may_differ = self.take()
        notes = self._group.operands.take_scalars(copies)
        checksums = [scalars.checksum(notes), *map(operands.checksum, waiting.values())]
        if said := copies.poll("comparing what goes into a split model", [may_differ, *checksums]):
            flags, numbers, *tensors = zip(*said, strict=True)
            if len(set(numbers)) > 1:
                scalars.compare(copies, notes)
            for problem, sums in zip(waiting, tensors, strict=True):
                if len(set(sums)) > 1 and not (problem is _GRADIENT and any(flags)):
                    operands.compare(copies, waiting[problem], problem)


def _add_sums(sums: list[Tensor], versions: WeakIdKeyDictionary, tensor: Tensor) -> None:
    """Every split layer comes here, so this takes one product, and none for an input that layers share."""
    with _private.unseen():
        if versions.get(tensor) == (version := _private.version(tensor)):
            return
        versions[tensor] = version
        if operands.may_differ(tensor) and _can_sum(tensor) and tensor.ndim:
            weights = _weights(tensor.shape[-1], tensor.dtype, tensor.device)
            sums.append((tensor.detach() @ weights).reshape(-1))


def _shortened(tensor: Tensor) -> Tensor:
    """Return weighted sums of short runs of a large tensor, such as logits, which takes one pass over it."""
    if tensor.numel() <= _LARGE or not _can_sum(tensor):
        return tensor
    flat = tensor.reshape(-1)
    end = len(flat) // _RUN * _RUN
    sums = flat[:end].view(-1, _RUN) @ _weights(_RUN, flat.dtype, flat.device)
    return torch.cat([sums, flat[end:]]) if sums.isfinite().all() else tensor


def _can_sum(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


@functools.lru_cache(256)
def _weights(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Their mean is not 0, so that a sum shows a shift of all elements."""
    wave = torch.arange(length, dtype=torch.float64, device="cpu").cos()
    return (wave + wave.sign() + 0.5).to(device, dtype)
