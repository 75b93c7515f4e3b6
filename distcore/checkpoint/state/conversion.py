"""Bringing a saved tensor into the layout and the dtype of its target."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from distcore.backend.checkpoints import Dims, window
from distcore.checkpoint.state import names, sources
from distcore.checkpoint.state.saved import Entry, Part
from distcore.checkpoint.state.sources import Source
from distcore.checkpoint.state.walk import Item
from distcore.checkpoint.store import DTYPES


class Misfit(Exception):
    """A saved tensor or value does not fit its target. The message follows the target's name."""


class Side(NamedTuple):
    """A tensor as it was saved, or as the target keeps it."""

    name: str
    shape: tuple[int, ...]
    dims: Dims | None
    flipped: bool

    @property
    def last(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_convolution(self) -> bool:
        return "window0" in (self.dims or ())


def arranged(
    parts: Sequence[Part], read: Callable[[Entry], Source], like: Item, shape: tuple[int, ...], foreign: bool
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
            source = sources.Rows(source, part.third, 3)
        have = Side(part.name, source.shape, meaning.dims, meaning.flipped)
        converted = _converted(source, have, Side(name, each, like.node.dims, like.node.flipped), foreign)
        if converted is None:
            raise problem
        found.append(converted)
    return sources.Stacked(found) if found[1:] else found[0]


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


def labelled(have: Side, want: Side, foreign: bool) -> tuple[Side, Side]:
    """Return both sides with what is known, or follows from their names, of their dimensions."""
    have, want = (
        side._replace(dims=None) if len(side.dims or ()) != len(side.shape) else side for side in (have, want)
    )
    return (_guessed(have, want), _guessed(want, have)) if _may_guess(have, want, foreign) else (have, want)


def _converted(source: Source, have: Side, want: Side, foreign: bool) -> Source | None:
    have, want = labelled(have, want, foreign)
    if have.dims is None or want.dims is None or (have.dims, have.flipped) == (want.dims, want.flipped):
        return source if have.shape == want.shape else None
    result = sources.Rearranged(source, have.dims, want.shape, want.dims)
    if not result.fits:
        return None
    spatial = [dim for dim, label in enumerate(want.dims) if label.startswith("window")]
    return result if have.flipped == want.flipped else sources.Flipped(result, spatial)


def _may_guess(have: Side, want: Side, foreign: bool) -> bool:
    """A tensor that keeps its name keeps its layout, except for a transposed convolution's kernel."""
    if have.last != want.last or len(have.shape) != len(want.shape):
        return names.neutral(have.last) == names.neutral(want.last) or "proj" in have.last + want.last
    return foreign and have.last == "kernel" and (have.flipped or want.flipped)


def _guessed(side: Side, other: Side) -> Side:
    ndim = len(side.shape)
    if side.dims is not None:
        return side
    if side.last == "weight" and ndim >= 2 and (other.flipped or other.last.startswith("embedding")):
        return side._replace(dims=("in", "out", *window(ndim - 2)), flipped=other.flipped)
    return side._replace(dims=names.guess_dims(side.name, ndim, other.dims, len(other.shape)))
