"""Dense layers beside a flattened image, whose features are in another order in each framework.

PyTorch flattens an image channel by channel, and Flax and Keras pixel by pixel. No checkpoint says where a
model flattens, so the caller does. Otherwise a load is refused if any layer is wide enough for an image.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from distcore.checkpoint.state import names, sources
from distcore.checkpoint.state.conversion import Misfit, Side
from distcore.checkpoint.state.sources import Source
from distcore.errors import ArgumentError

Flattened = Mapping[str, Mapping[str, int]]

_COLOURS = 3


class _Layer(NamedTuple):
    name: str
    inputs: int
    outputs: int


def check_option(flattened: Any) -> None:
    """Refuse an argument of `load` that is not valid."""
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


class Flattening:
    """The reordering that a load needs, given each tensor as it was saved and as the target keeps it."""

    def __init__(self, pairs: Iterable[tuple[Side, Side]], flattened: Flattened | None) -> None:
        self._sides = {want.name: (have, want) for have, want in pairs}
        self._convolutions: list[_Layer] = []
        self._dense: list[_Layer] = []
        self._vectors: dict[str, int] = {}
        self._to_channels_first: bool | None = None
        """None unless one side is PyTorch's and the other is not."""
        for have, want in self._sides.values():
            self._sort(have, want)
        self.doubts: dict[str, str] = {}
        """For each tensor that needs the option `flattened`, the reason."""
        self._channels: dict[str, Mapping[str, int]] = {}
        if self._convolutions and flattened is None:
            self._find_doubts()
        if flattened is None or self._to_channels_first is None:
            return
        for glob, sides in flattened.items():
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
        if len(want.shape) == 1:
            self._vectors[want.name] = want.shape[0]
        if not (have.dims and want.dims and "out" in want.dims and len(want.shape) > 1):
            return
        if not want.is_convolution:
            is_table = any(side.last.startswith("embedding") for side in (have, want))
            self._dense.append(_Layer(want.name, 0 if is_table else _size(want, "in"), _size(want, "out")))
            if self._to_channels_first is None and have.dims == want.dims[::-1]:
                self._to_channels_first = want.dims[0] == "out"
        elif (have.dims[0] == "window0") != (want.dims[0] == "window0"):
            self._to_channels_first = have.dims[0] == "window0"
            pytorchs = want if self._to_channels_first else have
            self._convolutions.append(_Layer(want.name, _size(pytorchs, "in"), _size(pytorchs, "out")))

    def _find_doubts(self) -> None:
        """The order matters from two pixels of two channels on, and other features may be joined to them."""
        outputs = {each.outputs for each in self._convolutions} - {1}
        channels = outputs | {each.inputs for each in self._convolutions} - {1}
        for name, inputs, width in self._dense:
            # The order of the model's own input is the caller's, and a picture is made whole or not at all.
            taken = [n for n in channels if inputs >= 2 * n and (n in outputs or n != _COLOURS)]
            given = [n for n in channels if width >= 2 * n and not (n == _COLOURS and width % n)]
            if taken:
                likeliest = max(taken, key=lambda n: (not inputs % n, n in outputs, n))
                self._doubt(name, "in", "take in", likeliest)
            elif given:
                self._doubt(name, "out", "give out", max(given, key=lambda n: (not width % n, n)))
        widths = {each.outputs for each in (*self._convolutions, *self._dense)}
        for name, size in {} if self.doubts else self._vectors.items():  # Such as a norm's on the image.
            if size not in widths and (fitting := [n for n in outputs if size % n == 0 and size > n]):
                self._doubt(name, "out", "belong to", max(fitting))

    def _doubt(self, name: str, label: str, verb: str, channels: int) -> None:
        example = {name.rpartition(".")[0]: {label: channels}}
        self.doubts[name] = (
            f"may {verb} a flattened image, whose features PyTorch orders by channel and others by pixel; "
            f"if it does, give the image's channels, as in flattened={example}; if no layer does, "
            "pass flattened={}"
        )


def _size(side: Side, label: str) -> int:
    return math.prod(size for size, each in zip(side.shape, side.dims or (), strict=True) if each == label)
