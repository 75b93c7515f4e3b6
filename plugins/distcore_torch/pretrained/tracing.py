"""Running a conversion of tensors without their data, so that each rank reads only its part of a result."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes  # noqa: F401  (It gives NumPy the names of the small floats.)
import numpy as np
import torch

from distcore import CheckpointError
from distcore.checkpoint.translators import Source, Translator
from distcore_torch._private import DispatchMode, argument_names, written_arguments
from distcore_torch.memory import dtype_name

Conversion = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]

_SAME = {"clone", "detach", "alias", "contiguous", "_to_copy"}
_RESHAPING = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten"}
_SPLITTING = {"split", "split_with_sizes", "chunk"}


def lazily(convert: Conversion, tensors: Mapping[str, Source]) -> dict[str, Source]:
    """Return what a conversion gives for saved tensors. It must also work on any that belong together.

    Cutting, joining, transposing and reshaping are done as the data is read. A result that needs any other
    operation is computed whole when it is read.
    """
    trace = _Trace()
    inputs = {name: trace.add(name, source) for name, source in tensors.items()}
    with torch.no_grad(), trace:
        results = convert(inputs)

    @functools.lru_cache(maxsize=1)
    def compute(names: tuple[str, ...]) -> Mapping[str, torch.Tensor]:
        with torch.no_grad():
            return convert({name: _tensor(Translator.read(tensors[name])) for name in names})

    return {
        name: trace.source(result)
        or _Computed(result, name, functools.partial(compute, trace.inputs(result)))
        for name, result in results.items()
    }


class _Group:
    """Tensors that operations have connected."""

    def __init__(self, *inputs: str) -> None:
        self.inputs = list(inputs)
        self.is_written = False
        self._merged: _Group | None = None

    @property
    def root(self) -> "_Group":
        group = self
        while group._merged is not None:
            group = group._merged
        return group

    def absorb(self, other: "_Group") -> None:
        if other is not self:
            self.inputs += other.inputs
            self.is_written |= other.is_written
            other._merged = self


class _Trace(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[torch.Tensor, Source | None, _Group]] = {}

    def add(self, name: str, source: Source) -> torch.Tensor:
        """Return a tensor without data that stands for a source."""
        # PyTorch lacks floats of 4 and 6 bits, which a cut or a join does not need to know.
        tensor = torch.empty(source.shape, dtype=getattr(torch, source.dtype, torch.uint8), device="meta")
        self._known[id(tensor)] = tensor, source, _Group(name)
        return tensor

    def source(self, tensor: torch.Tensor) -> Source | None:
        """Return a result as a view of the inputs, if it is one."""
        _, source, group = self._known.get(id(tensor)) or (None, None, _Group())
        return None if group.root.is_written else source

    def inputs(self, tensor: torch.Tensor) -> tuple[str, ...]:
        """Return the names of the inputs that a result is computed from."""
        return tuple(self._known[id(tensor)][2].root.inputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        operands, results = _tensors([*args, *(kwargs or {}).values()]), _tensors([result])
        groups = [self._known[id(each)][2] for each in operands if id(each) in self._known] or [_Group()]
        for group in groups:
            groups[0].root.absorb(group.root)
        groups[0].root.is_written |= bool(written_arguments(func, args, kwargs or {}))
        sources: list[Any] = list(map(self.source, operands))
        views = None
        if sources and all(sources) and all(each.numel() for each in operands):
            given = dict(zip(argument_names(func), args, strict=False))
            views = _views(func.overloadpacket.__name__, given | (kwargs or {}), sources, results)
        for index, tensor in enumerate(results):
            self._known[id(tensor)] = tensor, views[index] if views else None, groups[0]
        return result


def _tensors(values: list[Any]) -> list[torch.Tensor]:
    flat = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
    return [each for each in flat if isinstance(each, torch.Tensor)]


def _views(
    name: str, arguments: dict[str, Any], sources: list[Source], results: list[torch.Tensor]
) -> list[Source] | None:
    """Return the results of an operation that only moves elements."""
    if not results:
        return None
    source, shape = sources[0], tuple(results[0].shape)
    if name in _SAME:
        return [source]
    if name in _RESHAPING:
        return None if "dtype" in arguments else [Translator.reshaped(source, shape)]
    if name in ("cat", "stack"):
        dim = arguments.get("dim", 0) % len(shape)
        parts = (
            sources
            if name == "cat"
            else [Translator.reshaped(x, (*shape[:dim], 1, *shape[dim + 1 :])) for x in sources]
        )
        is_uniform = len({each.dtype for each in sources}) == 1
        return [Translator.joined(parts, dim, source.dtype if is_uniform else dtype_name(results[0]))]
    if not (ndim := len(source.shape)):
        return None
    if name in ("permute", "transpose", "t"):
        order = [dim % ndim for dim in arguments.get("dims", range(ndim))]
        if name != "permute":
            first, second = arguments.get("dim0", 0), arguments.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        return [Translator.permuted(source, order)]
    if name in _SPLITTING or name in ("unbind", "select", "slice"):
        dim = arguments.get("dim", 0) % ndim
        if name == "slice":
            kept = range(source.shape[dim])[
                arguments.get("start") : arguments.get("end") : arguments.get("step")
            ]
            return [Translator.narrowed(source, dim, kept.start, len(kept))] if kept.step == 1 else None
        start, views = arguments.get("index", 0) % source.shape[dim], []
        for result in results:
            length = result.shape[dim] if name in _SPLITTING else 1
            views.append(Translator.reshaped(Translator.narrowed(source, dim, start, length), result.shape))
            start += length
        return views
    return None


class _Computed:
    def __init__(self, like: torch.Tensor, name: str, compute: Callable[[], Mapping[str, Any]]) -> None:
        self.shape, self.dtype = tuple(like.shape), dtype_name(like)
        self._name, self._compute = name, compute

    def read(self, box: tuple[slice, ...], out: np.ndarray) -> None:
        result = self._compute().get(self._name)
        if result is None or tuple(result.shape) != self.shape:
            raise CheckpointError(f"{self._name!r} cannot be converted apart from the rest of the model.")
        part = result[box].contiguous()
        out[...] = part.reshape(-1).view(torch.uint8).numpy().view(dtype_name(part)).reshape(part.shape)


def _tensor(array: np.ndarray) -> torch.Tensor:
    bits = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return bits.view(getattr(torch, array.dtype.name)).reshape(array.shape)
