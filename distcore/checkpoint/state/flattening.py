"""Dense layers beside a flattened image, whose features are in another order in each framework.

PyTorch flattens an image channel by channel, and Flax and Keras pixel by pixel. No checkpoint says where a
model flattens, so the caller does. If the sizes suggest that it does somewhere, a load refuses to guess.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from distcore.checkpoint.state import names, sources
from distcore.checkpoint.state.conversion import Misfit, Side
from distcore.checkpoint.state.sources import Source
from distcore.errors import ArgumentError

Flattened = Mapping[str, Mapping[str, int]]

_PIXELS = 4
"""The least in an image, where sizes are only weak evidence."""
_WIDE = 16
_COLOURS = (1, 3)


class _Layer(NamedTuple):
    name: str
    inputs: int
    outputs: int


def check_option(flattened: Any) -> Flattened | None:
    """Return the argument of `load`, if it is valid."""
    is_valid = isinstance(flattened, Mapping) and all(
        isinstance(glob, str)
        and isinstance(sides, Mapping)
        and all(side in ("in", "out") and type(size) is int and size > 0 for side, size in sides.items())
        for glob, sides in flattened.items()
    )
    if flattened is not None and not is_valid:
        raise ArgumentError(
            f"flattened is {flattened!r:.100}. Give a dict such as {{'model.fc': {{'in': 32}}}}, from globs "
            "on layers to the channels of the image that they take in or give out."
        )
    return flattened


class Flattening:
    """What a load has to do about it, given each tensor as it was saved and as the target keeps it."""

    def __init__(self, pairs: Iterable[tuple[Side, Side]], flattened: Flattened | None) -> None:
        self._sides = {want.name: (have, want) for have, want in pairs}
        self._convolutions: list[_Layer] = []
        self._dense: list[_Layer] = []
        self._embedded: set[int] = set()
        self._to_channels_first = False
        for have, want in self._sides.values():
            self._sort(have, want)
        self.doubts: dict[str, str] = {}
        """Why each of some tensors cannot be loaded without the caller's word."""
        self._channels: dict[str, Mapping[str, int]] = {}
        if self._convolutions and flattened is None:
            self._doubt_inputs()
            self._doubt_outputs()
        for glob, sides in flattened.items() if self._convolutions and flattened else ():
            if not (found := list(filter(names.matcher(glob, "A key of flattened"), self._sides))):
                raise ArgumentError(f"flattened has {glob!r}, which matches no layer that is loaded.")
            self._channels |= dict.fromkeys(found, sides)

    def applied(self, source: Source, name: str) -> Source:
        """Return a tensor in the target's layout, or one of its slots, with its features in order too."""
        for label, channels in self._channels.get(name, {}).items():
            dims = self._sides[name][1].dims or ("out",) * len(source.shape)
            if dims.count(label) > 1:
                raise Misfit(f"has several dimensions for its {label}put, which flattened cannot reorder")
            if label in dims:
                if (size := source.shape[dims.index(label)]) % channels:
                    raise Misfit(f"has {size} {label}put features, which are no image of {channels} channels")
                rows = size // channels if self._to_channels_first else channels
                source = sources.Interleaved(source, dims.index(label), rows)
        return source

    def _sort(self, have: Side, want: Side) -> None:
        if not (have.dims and want.dims and "out" in want.dims and len(want.shape) > 1):
            return
        if not want.is_convolution:
            layer = _Layer(want.name, _size(want, "in"), _size(want, "out"))
            if have.dims[0] != want.dims[0]:
                self._dense.append(layer)
            else:
                self._embedded.add(layer.outputs)
        elif (have.dims[0] == "window0") != (want.dims[0] == "window0"):
            self._to_channels_first = have.dims[0] == "window0"
            pytorchs = want if self._to_channels_first else have
            self._convolutions.append(_Layer(want.name, _size(pytorchs, "in"), _size(pytorchs, "out")))

    def _doubt_inputs(self) -> None:
        """A dense layer is in doubt if its input may be an image, and nothing else explains its width."""
        channels = {each.outputs for each in self._convolutions} - {1}
        taken = {each.inputs for each in (*self._convolutions, *self._dense)}
        produced = {each.outputs for each in (*self._convolutions, *self._dense)}

        def images(width: int) -> list[int]:
            return [n for n in sorted(channels) if (width > n and width % n == 0) or width >= _PIXELS * n]

        # Pooling keeps the width of the last convolution, but a later, narrower one may be flattened to it.
        later = {n: _after({n}, self._convolutions) for n in channels}
        pooled = {n for n in channels if not any(m < n and n % m == 0 for m in later[n])}
        direct = {x.inputs for x in self._dense if x.inputs not in produced and not images(x.inputs)}
        explained = _after(self._embedded | pooled | direct, self._dense)
        for name, width, _ in self._dense:
            unused = [n for n in images(width) if n not in taken and width % n == 0]
            if found := unused or (images(width) if width not in explained else []):
                self._doubt(name, "in", "take in", found[-1])

    def _doubt_outputs(self) -> None:
        """A dense layer is in doubt if no other takes its output, and a convolution may, as an image."""
        produced = {each.outputs for each in self._convolutions if each.inputs != each.outputs}
        produced |= {each.outputs for each in self._dense} | self._embedded
        for name, _, width in self._dense:
            for n in sorted({each.inputs for each in self._convolutions} - set(_COLOURS)):
                is_likely = n not in produced or (n >= _WIDE and width >= _PIXELS * n)
                if is_likely and width > n and width % n == 0 and self._is_last(name, width):
                    self._doubt(name, "out", "give out", n)

    def _is_last(self, name: str, width: int) -> bool:
        return all(each.inputs != width or each.name == name for each in self._dense)

    def _doubt(self, name: str, label: str, verb: str, channels: int) -> None:
        example = {name.rpartition(".")[0]: {label: channels}}
        self.doubts[name] = (
            f"may {verb} a flattened image, whose features PyTorch orders by channel and others by pixel; "
            f"if it does, give the image's channels, as in flattened={example}; if no layer does, "
            "pass flattened={}"
        )


def _size(side: Side, label: str) -> int:
    return math.prod(size for size, each in zip(side.shape, side.dims or (), strict=True) if each == label)


def _after(widths: set[int], layers: list[_Layer]) -> set[int]:
    """Return some widths, and those to which layers lead from them."""
    while more := {each.outputs for each in layers if each.inputs in widths} - widths:
        widths = widths | more
    return widths
