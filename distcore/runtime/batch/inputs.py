"""Checking ``tensors[device][i]``, and giving results the same form."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from distcore.allreduce.bucketing import Kind
from distcore.allreduce.reduction import result_dtype
from distcore.collectives.operands import Adjoint, Operands
from distcore.control.checks import Description, Options
from distcore.control.checks.description import LEAF
from distcore.errors import ArgumentError, UnsupportedError
from distcore.tensors import Tensor, TensorOps, nest
from distcore.tensors.dtypes import ITEM_SIZES, numpy_dtype
from distcore.tensors.sparse import Entries

CALLER = "BatchAllReduce"


class SparseKind(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: str
    sparse_dims: int
    index_dtype: str


@attrs.frozen(cache_hash=True)
class Form:
    """The shapes and dtypes of a batch. Ranks must agree on it, and a plan is made for each."""

    length: int
    dense: tuple[tuple[int, Kind], ...]
    sparse: tuple[tuple[int, SparseKind], ...]
    devices: tuple[Any, ...] = attrs.field(repr=False)

    @property
    def is_wide(self) -> bool:
        """Whether it has a 64-bit type."""
        dtypes = [dtype for _, (_, dtype) in self.dense]
        dtypes += [dtype for _, kind in self.sparse for dtype in (kind.dtype, kind.index_dtype)]
        return any(ITEM_SIZES[dtype] == 8 for dtype in dtypes)

    def described(self, options: Options) -> Description:
        """Return what ranks compare."""
        kinds: dict[int, Any] = dict(self.dense)
        for position, kind in self.sparse:
            kinds[position] = kind.shape, f"{kind.dtype} sparse by {kind.sparse_dims} {kind.index_dtype}"
        outline = tuple((position, LEAF if position in kinds else None) for position in range(self.length))
        return Description(CALLER, options, outline, tuple(kinds[position] for position in sorted(kinds)))

    def rows(self, sums: Sequence[Tensor]) -> list[list[Any]]:
        """Return ``rows[device][i]`` from tensors listed position by position, the dense ones first."""
        rows: list[list[Any]] = [[None] * self.length for _ in self.devices]
        places = itertools.product((position for position, _ in (*self.dense, *self.sparse)), rows)
        for (position, row), tensor in zip(places, sums, strict=True):
            row[position] = tensor
        return rows

    def zeros(self, ops: TensorOps, op: str = "max") -> list[Tensor]:
        """Return what `rows` takes, all zero, in the dtypes that `op` gives. By default those are its own."""

        def make(shape: Sequence[Any], dtype: str) -> Tensor:
            return ops.from_numpy(np.zeros(shape, numpy_dtype(dtype)))

        tensors = []
        for _, (shape, dtype) in self.dense:
            tensors += [ops.devices.move(make(shape, result_dtype(dtype, op)), d) for d in self.devices]
        for _, kind in self.sparse:
            values = make((0, *kind.shape[kind.sparse_dims :]), result_dtype(kind.dtype, op))
            entries = Entries(make((0, kind.sparse_dims), kind.index_dtype), values, kind.shape)
            tensors += spread_entries(ops, entries, self.devices)
        return tensors


class ReductionInputs:
    """One call's tensors, each on its device.

    A position is sparse if all of this process's tensors there are, and missing if all are None. Otherwise it
    is dense, and None stands for zeros.

    Attributes:
        dense: For each dense position, a tensor for each device.
        sparse: For each sparse position, the entries of the devices that have any.
    """

    def __init__(
        self,
        ops: TensorOps,
        tensors: Any,
        devices: Sequence[Any],
        *,
        per_device: bool,
        keep_sparse: bool,
        inplace: bool = False,
    ) -> None:
        _check_lists(ops, tensors, len(devices))
        self._ops = ops
        self.may_overwrite = False
        self.adjoint: Adjoint = _no_gradient
        entries: dict[int, Any] = {}
        for position, column in enumerate(zip(*tensors, strict=True) if keep_sparse else ()):
            opened = [ops.entries(t) if ops.is_tensor(t) else None for t in column if t is not None]
            if opened and all(opened):
                entries[position] = opened
        self._given = [[None if i in entries else t for i, t in enumerate(row)] for row in tensors]
        self.operands = Operands(ops, CALLER, self._given, per_device, differentiable=True, inplace=inplace)
        admitted = iter(self.operands.tensors)
        columns = zip(
            *([t if t is None else next(admitted) for t in row] for row in self._given), strict=True
        )
        dense = {i: column for i, column in enumerate(columns) if any(t is not None for t in column)}
        self.form = Form(
            len(tensors[0]),
            tuple((i, self._dense_kind(i, column)) for i, column in dense.items()),
            tuple((i, _only(i, list(map(self._sparse_kind, parts)))) for i, parts in entries.items()),
            tuple(devices),
        )
        self.sparse: list[list[Entries]] = list(entries.values())
        with self.operands.exact():
            self.dense = [self._placed(column) for column in dense.values()]

    def open_for_writing(self, op: str) -> None:
        """Refuse tensors that cannot take their sums."""
        if self.form.sparse:
            raise ArgumentError(
                f"{CALLER}: tensor {self.form.sparse[0][0]} is sparse, and its sum has more entries. Drop "
                "inplace=True, and use the result."
            )
        self.operands.check_in_place(op)
        self.may_overwrite = self.operands.may_overwrite()

    @property
    def has_gaps(self) -> bool:
        """Whether some device has None where another has a dense tensor."""
        return len(self.operands.tensors) < len(self.dense) * len(self.form.devices)

    def results(self, sums: Sequence[Tensor], inplace: bool) -> list[list[Any]]:
        """Do what `Form.rows` does, giving host values back as such, and storing the sums if `inplace`."""
        rows = self.form.rows(sums)
        places = [(d, i) for d, row in enumerate(self._given) for i, t in enumerate(row) if t is not None]
        with self.operands.exact():
            restored = self.operands.results(
                [rows[d][i] for d, i in places], inplace=inplace, adjoint=self.adjoint
            )
        for d, i in places:
            rows[d][i] = restored[d][i]
        return rows

    def _placed(self, column: Sequence[Tensor | None]) -> list[Tensor]:
        ops, example = self._ops, next(tensor for tensor in column if tensor is not None)
        return [
            ops.devices.move(ops.xp.zeros_like(example) if tensor is None else tensor, device)
            for tensor, device in zip(column, self.form.devices, strict=True)
        ]

    def _dense_kind(self, position: int, column: Sequence[Tensor | None]) -> Kind:
        kind = _only(position, [(tuple(t.shape), self._ops.dtype(t)) for t in column if t is not None])
        if None in kind[0]:
            raise ArgumentError(
                f"{CALLER}: tensor {position} has shape {kind[0]}, and packing needs every size when the "
                "function is traced. Set the shape, or use rt.all_reduce."
            )
        return kind

    def _sparse_kind(self, entries: Entries) -> SparseKind:
        shape = tuple(size if isinstance(size, int) else None for size in entries.shape)
        if (dtype := self._ops.dtype(entries.values)) not in ITEM_SIZES:
            raise ArgumentError(f"{CALLER}: a tensor has dtype {dtype}. Use one of: {', '.join(ITEM_SIZES)}.")
        return SparseKind(shape, dtype, entries.indices.shape[1], self._ops.dtype(entries.indices))


def spread_entries(ops: TensorOps, entries: Entries, devices: Sequence[Any]) -> list[Tensor]:
    """Return a sparse tensor of its own for each device."""
    tensors = []
    for number, device in enumerate(devices):
        with ops.devices.scope(device):
            parts = [ops.devices.move(part, device) for part in entries[:2]]
            indices, values = map(ops.copy, parts) if number else parts
            tensors.append(ops.from_entries(Entries(indices, values, entries.shape)))
    return tensors


def _no_gradient(gradients: Any) -> Any:
    raise UnsupportedError(
        f"{CALLER} has a gradient only with one device per process, and without defer or "
        "error feedback. Use rt.all_reduce, or stop the gradient of the tensors that you pass."
    )


def _only(position: int, kinds: Sequence[Any]) -> Any:
    if different := next((kind for kind in kinds if kind != kinds[0]), None):
        raise ArgumentError(
            f"{CALLER}: tensor {position} is {kinds[0]} on one device and {different} on another. Give it "
            "one shape and dtype on all."
        )
    return kinds[0]


def _check_lists(ops: TensorOps, tensors: Any, devices: int) -> None:
    if not isinstance(tensors, list | tuple) or not all(isinstance(row, list | tuple) for row in tensors):
        raise ArgumentError(
            f"{CALLER} takes tensors[local device][i], a list of lists. For one device, pass [tensors]."
        )
    if len(tensors) != devices:
        raise ArgumentError(
            f"{CALLER} got {len(tensors)} lists, and this process has {devices} "
            f"device{'s' * (devices > 1)}. Pass one list for each, or set devices_per_process in dc.init."
        )
    for device, row in enumerate(tensors):
        if len(row) != len(tensors[0]):
            raise ArgumentError(
                f"{CALLER} got {len(tensors[0])} tensors for device 0 and {len(row)} for device {device}. "
                "Pass equally many, with None for one that is missing."
            )
        for position, leaf in enumerate(row):
            if leaf is not None and not ops.is_tensor(leaf) and nest.open_node(ops, leaf) is not None:
                raise ArgumentError(
                    f"{CALLER}: tensors[{device}][{position}] is a {type(leaf).__name__}. Pass flat lists of "
                    "tensors, or give the nest to rt.all_reduce."
                )
