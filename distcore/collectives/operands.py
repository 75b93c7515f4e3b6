"""Turning the nest that a user passes to a collective into tensors, and the results back into a nest."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from distcore.allreduce.reduction import result_dtype
from distcore.control.checks.description import LEAF, Outline, outline_of
from distcore.errors import ArgumentError
from distcore.tensors import Tensor, TensorOps, nest
from distcore.tensors.dtypes import ITEM_SIZES
from distcore.tensors.totals import REFUSAL

HOST_VALUES = (np.ndarray, np.generic, bool, int, float)


Gradients: TypeAlias = dict[int, Tensor]
"""By the place of their leaf in a nest."""

Adjoint: TypeAlias = Callable[[Gradients], Gradients]
"""Gives the gradients of a collective's inputs from those of its results."""


def are_disjoint(ranges: Iterable[tuple[int, int] | None]) -> bool:
    """Whether no two of some results of `TensorOps.writable_range` overlap."""
    spans = sorted(span for span in ranges if span is not None)
    return all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


class Operands:
    """The checked leaves of a nest. NumPy values and Python numbers come back as what they were."""

    def __init__(
        self,
        ops: TensorOps,
        collective: str,
        tree: Any,
        per_device: bool = False,
        *,
        differentiable: bool = False,
        inplace: bool = False,
    ) -> None:
        """`per_device` says that the leaves are values inside `Runtime.manual`, and so stay in autodiff.

        Other values travel outside autodiff. If they are `differentiable`, `results` brings them back in.
        """
        self._per_device = per_device
        self._ops = ops
        self.collective = collective
        self._tree = tree
        self._leaves, self._rebuild = nest.flatten(ops, tree)
        self._wide = False
        self._given = self._leaves
        if not per_device:
            self._leaves = [ops.own_rows(leaf) if ops.is_tensor(leaf) else leaf for leaf in self._given]
        self.tensors = [self._admit(leaf) for leaf in self._leaves]
        self.finish: Callable[[int, Tensor], Tensor] | None = None
        """What to apply to the result in each place."""
        self.tracked: dict[int, Tensor] = {}
        """The leaves that may need a gradient, by place and within autodiff."""
        for place, leaf in enumerate(self._leaves if differentiable and not per_device else ()):
            if ops.is_tensor(leaf) and (source := ops.tracked(leaf, inplace)) is not None:
                self.tracked[place] = source

    def name(self, index: int) -> str:
        """Return how an error refers to one of the tensors."""
        return self._name(self._leaves[index])

    def outline(self) -> Outline:
        """Return the nest without its values."""
        leaves = self._given
        return LEAF if len(leaves) == 1 and leaves[0] is self._tree else outline_of(self._ops, self._tree)

    def exact(self) -> contextlib.AbstractContextManager[Any]:
        """Return the scope in which to compute on the tensors, so that none is narrowed."""
        return self._ops.exact() if self._wide else contextlib.nullcontext()

    def check_in_place(self, op: str) -> None:
        """Refuse leaves that cannot hold the result of a reduction."""
        for index, dtype in enumerate(map(self._ops.dtype, self.tensors)):
            if (wanted := result_dtype(dtype, op)) != dtype:
                raise ArgumentError(
                    f"{self.name(index)} is {dtype} and its {op} is {wanted}. "
                    "Drop inplace=True, or convert it first."
                )

    def check_summable(self, op: str, participants: int) -> None:
        """Do `refuse_totals` if the reduction is a sum. Any other leaves such a value as it is."""
        if op == "sum":
            self.refuse_totals(participants)

    def refuse_totals(self, participants: int) -> None:
        """Refuse to count a value of the whole batch once for each rank."""
        ops = self._ops
        for index, leaf in enumerate(self._given if participants > 1 and not self._per_device else ()):
            if ops.is_tensor(leaf) and ops.is_total(leaf):
                raise ArgumentError(f"{self.name(index)} {REFUSAL}")

    def may_overwrite(self) -> bool:
        """Check that every leaf can be written, and say whether each has its memory to itself."""
        ranges = []
        for leaf in self._leaves:
            try:
                if self._ops.is_tensor(leaf):
                    ranges.append(self._ops.writable_range(leaf))
                elif isinstance(leaf, np.ndarray) and not leaf.flags.writeable:
                    raise ArgumentError("it is read-only")
            except ArgumentError as error:
                raise ArgumentError(
                    f"{self._name(leaf)} cannot be changed in place: {error}. Drop inplace=True."
                ) from None
        return not self.tracked and are_disjoint(ranges)

    def results(
        self, tensors: Sequence[Tensor], *, inplace: bool = False, adjoint: Adjoint | None = None
    ) -> Any:
        """Return the nest of results, after storing them in the leaves if `inplace`.

        The results of `tracked` leaves get their gradient from `adjoint`, unless they have one already.
        """
        tensors, places = list(tensors), list(self.tracked)
        if self.finish:
            tensors = list(itertools.starmap(self.finish, enumerate(tensors)))
        if places and adjoint:

            def backward(gradients: list[Tensor]) -> list[Tensor]:
                return list(adjoint(dict(zip(places, gradients, strict=True))).values())

            attached = self._ops.attach(list(self.tracked.values()), [tensors[i] for i in places], backward)
            for place, tensor in zip(places, attached, strict=True):
                tensors[place] = tensor
        pairs = enumerate(zip(self._leaves, tensors, strict=True))
        return self._rebuild([self._restore(*pair, inplace, place in self.tracked) for place, pair in pairs])

    def _name(self, leaf: Any) -> str:
        given = next(each for each, own in zip(self._given, self._leaves, strict=True) if own is leaf)
        path = nest.path_of(self._ops, self._tree, given)
        return f"{self.collective}: the value{f' at {path}' if path else ''}"

    def _admit(self, leaf: Any) -> Tensor:
        ops = self._ops
        if self._per_device and ops.is_tensor(leaf):
            tensor = leaf
        elif ops.is_tensor(leaf):
            if ops.is_global(leaf):
                raise ArgumentError(
                    f"{self._name(leaf)} is a global tensor, which already spans the devices. "
                    "Pass one ordinary tensor per process, or call the collective inside rt.manual."
                )
            tensor = ops.operand(leaf)
        elif isinstance(leaf, HOST_VALUES):
            try:
                tensor = ops.from_host(leaf, "it")
            except ArgumentError as error:
                raise ArgumentError(f"{self._name(leaf)} cannot be sent: {error}") from None
        else:
            raise ArgumentError(
                f"{self._name(leaf)} is a {type(leaf).__name__}. Pass this backend's tensors, NumPy arrays "
                "or numbers, alone or in dicts, lists and tuples."
            )
        dtype = ops.dtype(tensor)
        if dtype not in ITEM_SIZES:
            raise ArgumentError(f"{self._name(leaf)} has dtype {dtype}. Use one of: {', '.join(ITEM_SIZES)}.")
        self._wide = self._wide or ITEM_SIZES[dtype] == 8
        return tensor

    def _restore(self, leaf: Any, result: Tensor, inplace: bool, tracked: bool) -> Any:
        ops = self._ops
        if ops.is_tensor(leaf):
            return (ops.write_tracked if tracked else ops.write)(leaf, result) if inplace else result
        if self._per_device or ops.is_traced(result):
            return result
        array = ops.to_numpy(result)
        if not isinstance(leaf, np.ndarray):
            return array if array.ndim else array[()] if isinstance(leaf, np.generic) else array.item()
        if inplace:
            leaf[...] = array
            return leaf
        return array
