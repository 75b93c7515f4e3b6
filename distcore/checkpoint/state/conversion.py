"""Bringing a saved tensor into the layout and the dtype of its target."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distcore.backend.checkpoints import Dims, window
from distcore.checkpoint.state import names, sources
from distcore.checkpoint.state.saved import Entry, Part, Saved
from distcore.checkpoint.state.sources import Joined, Narrowed, Source
from distcore.checkpoint.state.walk import Item
from distcore.checkpoint.store import DTYPES
from distcore.errors import ArgumentError

TransposeKernel = Mapping[str, bool]

_LINEN_CONVOLUTION = re.compile(r"(?:.*\.)?Conv(Transpose)?_\d+\.\w+")
_GPT2_DENSE = re.compile(r"(.*\.)?(c_attn|c_fc|c_proj|q_attn)\.weight")


class Misfit(Exception):
    """A saved tensor or value does not fit its target. The message follows the target's name."""


class Side(NamedTuple):
    """A tensor as it was saved, or as the target keeps it."""

    name: str
    shape: tuple[int, ...]
    dims: Dims | None
    flipped: bool
    transposed: bool = False

    @property
    def last(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_convolution(self) -> bool:
        return "window0" in (self.dims or ())


def arranged(
    parts: Sequence[Part],
    read: Callable[[Entry], Source],
    like: Item,
    shape: tuple[int, ...],
    layouts: "DimLabels",
) -> Source:
    """Return saved tensors in the layout of a cell. `read` may give a parameter's slot in its place."""
    if len(parts) > 1 and (not shape or shape[0] % len(parts)):
        raise Misfit(f"has shape {shape}, which does not stack {len(parts)} tensors")
    each = shape if len(parts) == 1 else (shape[0] // len(parts), *shape[1:])
    found = []
    for part, name in zip(parts, names.stacked_in(like.name) if parts[1:] else [like.name], strict=True):
        source, meaning = read(part.entry), part.entry.meaning
        problem = Misfit(
            f"has shape {shape}, and {'it' if part.entry.key == like.name else repr(part.entry.key)} was "
            f"saved with shape {source.shape}"
        )
        if part.third is not None:
            if not source.shape or source.shape[0] % 3:
                raise problem
            source = Narrowed(source, 0, part.third * source.shape[0] // 3, source.shape[0] // 3)
        have = Side(part.name, source.shape, meaning.dims, meaning.flipped, meaning.transposed)
        want = Side(name, each, like.node.dims, like.node.flipped, like.node.transposed)
        have, want, doubt = layouts.labelled(have, want)
        if doubt:
            raise Misfit(doubt)
        converted = _converted(source, have, want)
        if converted is None:
            raise problem
        found.append(converted)
    return Joined(found, 0, found[0].dtype) if found[1:] else found[0]


def check_dtype(source: Source, dtype: str, cast: bool) -> None:
    """Refuse a conversion that may change values, unless it was asked for."""
    have, want = DTYPES[source.dtype], DTYPES[dtype]
    if have == want or (cast and have.kind != "c"):
        return
    if _family(source.dtype) == _family(dtype) and np.can_cast(have, want):
        return
    if not source.shape and have.kind != "c":  # Frameworks count in different types.
        value = sources.whole(source)
        with np.errstate(all="ignore"):
            if value.astype(want).item() == value.item():
                return
    raise Misfit(f"is {dtype}, and was saved as {source.dtype}")


def _family(dtype: str) -> str:
    return next(family for family in ("float", "int", "bool", "complex") if family in dtype)


def check_transpose_kernel(option: Any) -> None:
    """Refuse an argument of `load` that is not valid."""
    valid = isinstance(option, Mapping) and all(tuple(map(type, x)) == (str, bool) for x in option.items())
    if option is not None and not valid:
        raise ArgumentError(f"transpose_kernel is {option!r:.100}. Give a dict like {{'model.up': False}}.")


def stated_kind(option: TransposeKernel | None, name: str, kernel: str) -> tuple[bool | None, bool]:
    """Return a layer's `transpose_kernel` if it is given, and whether the layer is said to be ordinary."""
    given = (flag for glob, flag in (option or {}).items() if names.matcher(glob, "transpose_kernel")(name))
    linen = _LINEN_CONVOLUTION.fullmatch(kernel)
    return next(given, None), not linen[1] if linen else option is not None


def transposed_doubt(name: str) -> str:
    """Return why a convolution cannot be converted without `transpose_kernel`."""
    return (
        "may belong to a transposed convolution, whose layout depends on Flax's transpose_kernel; give that "
        f"setting, as in transpose_kernel={ {name.rpartition('.')[0]: False} }; if no layer is transposed, "
        "pass transpose_kernel={}"
    )


class DimLabels:
    """Works out what the dimensions of a load's tensors mean, where no layer says so."""

    def __init__(self, saved: Saved, transpose_kernel: TransposeKernel | None) -> None:
        self._option = transpose_kernel
        self._is_from_keras = saved.reader.framework == "tensorflow"
        self._is_foreign = (saved.summary.framework or saved.reader.framework or "jax") != saved.backend
        self._gpt2_layouts: set[Dims] = set()

    def labelled(self, have: Side, want: Side) -> tuple[Side, Side, str | None]:
        """Return both sides with their dimensions, and the reason if those cannot be told.

        Pass all of a load's tensors once before using the results, as one may settle another's layout.
        """
        have, want = (s if len(s.dims or ()) == len(s.shape) else s._replace(dims=None) for s in (have, want))
        if len(have.shape) == len(want.shape) and {have.last, want.last} <= {"weight", "kernel", "w"}:
            resolve = self._convolution if len(have.shape) > 2 else self._dense
            if found := resolve(have, want):
                return found
        # Otherwise, a tensor that keeps its name keeps its layout.
        is_renamed = have.last != want.last or len(have.shape) != len(want.shape)
        is_alike = names.neutral(have.last) == names.neutral(want.last) or "proj" in have.last + want.last
        if is_renamed and is_alike:
            return _guessed(have, want), _guessed(want, have), None
        return have, want, None

    def _convolution(self, have: Side, want: Side) -> tuple[Side, Side, str | None] | None:
        """Label a convolution that may be transposed, if just one side is a Flax kernel without its layer."""
        is_saved = have.dims is None and have.last != "weight" and not self._is_from_keras
        if is_saved == (want.dims is None and want.last != "weight"):
            return None
        kernel, other = (have, want) if is_saved else (want, have)
        if other.dims is not None and not (other.flipped or other.transposed):
            return None
        flag, is_ordinary = stated_kind(self._option, want.name, kernel.name)
        is_flax = other.last != "weight" and not (self._is_foreign and (other.flipped or other.dims is None))
        if flag is None and is_flax and have.shape == want.shape:
            return None
        known = other if other.dims else _as_transposed(other, True)
        pairs = {each: (_as_transposed(kernel, each), known) for each in (False, True)}
        if flag is None:
            fitting = [each for each, pair in pairs.items() if len(set(map(_sizes, pair))) == 1]
            # An ordinary convolution converts as a transposed one with transpose_kernel=True does.
            if not fitting or (other.dims is None and True in fitting and (is_ordinary or len(fitting) == 1)):
                return None
        else:
            fitting = [flag]
        have, want = pairs[fitting[0]][:: 1 if is_saved else -1]
        return have, want, transposed_doubt(want.name) if fitting[1:] else None

    def _dense(self, have: Side, want: Side) -> tuple[Side, Side, str | None] | None:
        """Label a ``weight`` without its layer, whose match is a dense layer's kernel."""
        weight, kernel = (have, want) if have.last == "weight" else (want, have)
        if len(have.shape) != 2 or weight.dims or have.last == want.last or weight.last != "weight":
            return None
        if self._is_from_keras and kernel.dims is None:  # Its "kernel" may be an embedding.
            return None
        found: set[Dims] = {("out", "in")}
        if _GPT2_DENSE.fullmatch(weight.name):  # They are Conv1D in transformers, and Linear elsewhere.
            if len(set(weight.shape)) == 1:
                found = self._gpt2_layouts
            else:
                self._gpt2_layouts |= (found := {("in", "out")} if weight.shape == kernel.shape else found)
        weight, kernel = weight._replace(dims=min(found, default=None)), _guessed(kernel, weight)
        doubt = None if len(found) == 1 else "may be a Conv1D or a Linear in PyTorch, whose layouts differ"
        return (weight, kernel, doubt) if have.last == "weight" else (kernel, weight, doubt)


def _as_transposed(side: Side, flipped: bool) -> Side:
    spatial = window(len(side.shape) - 2)
    if side.last == "weight":
        return side._replace(dims=("in", "out", *spatial), flipped=True)
    return side._replace(dims=(*spatial, *(("out", "in") if flipped else ("in", "out"))), flipped=flipped)


def _sizes(side: Side) -> frozenset[tuple[str, int]]:
    return frozenset(zip(side.dims or (), side.shape, strict=True))


def _converted(source: Source, have: Side, want: Side) -> Source | None:
    if have.dims is None or want.dims is None or (have.dims, have.flipped) == (want.dims, want.flipped):
        return source if have.shape == want.shape else None
    result = sources.Rearranged(source, have.dims, want.shape, want.dims)
    if not result.fits:
        return None
    spatial = [dim for dim, label in enumerate(want.dims) if label.startswith("window")]
    return result if have.flipped == want.flipped else sources.Flipped(result, spatial)


def _guessed(side: Side, other: Side) -> Side:
    ndim = len(side.shape)
    if side.dims is not None:
        return side
    if side.last == "weight" and ndim >= 2 and (other.flipped or other.transposed):
        return _as_transposed(side, True)
    if side.last == "weight" and ndim == 2 and other.last.startswith("embedding"):
        return side._replace(dims=("in", "out"))
    return side._replace(dims=names.guess_dims(side.name, ndim, other.dims, len(other.shape)))
