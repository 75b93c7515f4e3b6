"""All of a process's devices as one participant, so that logic written for one tensor serves them too."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from distcore.allreduce.link import Link
from distcore.comm.group import Group, Peers
from distcore.comm.packing import map_fused
from distcore.comm.topology import Topology
from distcore.comm.widening import ARITHMETIC_DTYPES, Widening
from distcore.errors import UnsupportedError
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.cell import StateCell


class Bundle:
    """One tensor on each device of this process, all of one shape and dtype."""

    __array_ufunc__ = None

    def __init__(self, ops: "BundleOps", parts: Sequence[Tensor]) -> None:
        self.ops = ops
        self.parts = list(parts)

    @property
    def shape(self) -> Any:
        return self.parts[0].shape


def _add_operator(name: str, function: Callable[..., Any]) -> None:
    setattr(Bundle, f"__{name}__", lambda *operands: operands[0].ops.each(function, *operands))
    setattr(Bundle, f"__r{name}__", lambda own, other: own.ops.each(function, other, own))


for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "eq", "ne", "lt", "le", "gt", "ge", "getitem"):
    _add_operator(_name, getattr(operator, _name))


class _Namespace:
    def __init__(self, ops: "BundleOps") -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Callable[..., Bundle]:
        return functools.partial(self._ops.each, getattr(self._ops.inner.xp, name))


def _on_each(name: str) -> Any:
    return lambda self, *arguments: self.each(getattr(self.inner, name), *arguments)


def _of_first(name: str) -> Any:
    return lambda self, bundle: getattr(self.inner, name)(bundle.parts[0])


class BundleOps(TensorOps):
    """Applies a framework's operations on every device."""

    cast, reshape, transpose, pad, copy = map(_on_each, ("cast", "reshape", "transpose", "pad", "copy"))
    dtype, shape, is_traced, on_cpu = map(_of_first, ("dtype", "shape", "is_traced", "on_cpu"))
    writable_range = _of_first("writable_range")

    def __init__(self, link: Link) -> None:
        self.link = link
        self.inner = link.ops
        self.xp = _Namespace(self)

    def each(self, function: Callable[..., Any], *arguments: Any) -> Bundle:
        """Call a function on each device, with that device's part of every bundle."""
        results = []
        for i, device in enumerate(self.link.devices.values()):
            with self.inner.devices.scope(device):
                results.append(function(*(a.parts[i] if isinstance(a, Bundle) else a for a in arguments)))
        return Bundle(self, results)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Bundle)

    def from_numpy(self, array: np.ndarray, like: Bundle | None = None) -> Bundle:
        tensor = self.inner.from_numpy(array, like and like.parts[0])
        return Bundle(self, list(self.link.spread(tensor, list(self.link.devices)).values()))

    def to_numpy(self, tensor: Bundle) -> np.ndarray:
        return np.stack([self.inner.to_numpy(part) for part in tensor.parts])

    def concat(self, tensors: Sequence[Bundle], dim: int = 0) -> Bundle:
        return self.each(lambda *parts: self.inner.concat(parts, dim), *tensors)

    def concat_into(self, vectors: Sequence[Bundle], spare: Bundle) -> Bundle:
        return self.each(lambda own, *parts: self.inner.concat_into(parts, own), spare, *vectors)

    def split(self, flat: Bundle, sizes: Sequence[int]) -> list[Bundle]:
        pieces = self.each(self.inner.split, flat, sizes).parts
        return [Bundle(self, parts) for parts in zip(*pieces, strict=True)]

    def cell(self, like: Bundle) -> StateCell:
        return _Cells(self.each(self.inner.cell, like))


class _Cells(StateCell):
    """Holds a bundle of cells."""

    def read(self) -> Bundle:
        return self._tensor.ops.each(lambda cell: cell.read(), self._tensor)

    def write(self, tensor: Bundle) -> None:
        self._tensor.ops.each(lambda cell, part: cell.write(part), self._tensor, tensor)


class DeviceGroup(Group):
    """Reduces within each process, by the framework's collective or by copies, and then between processes."""

    def __init__(self, ops: BundleOps, between: Callable[..., list[Tensor]], native: bool) -> None:
        """`between` is the all-reduce of an algorithm."""
        self._ops = ops
        self._link = link = ops.link
        self._between = between
        self._native = native
        self._widening = Widening(ops, ARITHMETIC_DTYPES, link.processes.size * len(link.devices))

    def all_reduce(self, tensors: Sequence[Bundle], op: str, *, overwrite: bool = False) -> list[Bundle]:
        return map_fused(
            self._ops, lambda tensor, _: self._widening.reduce(self._reduce, tensor, op), tensors
        )

    def permute(self, tensor: Bundle, pairs: Sequence[tuple[int, int]]) -> Bundle:
        values, zeros = self._values(self._ops.copy(tensor)), self._values(self._ops.xp.zeros_like(tensor))
        arrived = self._link.send(values, tuple(pairs), lambda: tensor.parts[0], False)
        return Bundle(self._ops, list((zeros | arrived).values()))

    def barrier(self) -> None:
        self._link.processes.fastest([]).barrier()

    def _reduce(self, tensor: Bundle, op: str) -> Bundle:
        link, values = self._link, self._values(tensor)
        if link.processes.size == 1:
            return Bundle(self._ops, list(link.reduce_locally(values, op, self._native).values()))
        first = next(iter(values))
        own = link.reduce_locally(values, op, True)[first] if self._native else link.total(values, op)
        (total,) = self._between(link.processes, [own], op, overwrite=True)
        return Bundle(self._ops, list(link.spread(total, list(values)).values()))

    def _values(self, tensor: Bundle) -> dict[int, Tensor]:
        return dict(zip(self._link.devices, tensor.parts, strict=True))

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(
            "Across several devices of a process, an algorithm has only all_reduce, permute and barrier. "
            "Write it as a schedule, which can use every collective."
        )

    broadcast = all_gather = reduce_scatter = all_to_all = _refuse


def bundled(
    processes: Peers, topology: Topology, native: Callable[..., Any], auto: Callable[..., Any]
) -> Peers:
    """Return the peers of this process's devices, whose tensors are bundles."""
    ops = BundleOps(Link(processes, processes.ops.devices.natives))
    index = Bundle(ops, list(ops.link.devices))
    groups = DeviceGroup(ops, native, True), DeviceGroup(ops, auto, False)
    return Peers(ops, topology.size, index, *groups, topology=topology)
