"""An all-reduce as data, which can be proved and costed without a device and run on any backend.

Every device starts with its own tensor, padded with zeros and cut into equal chunks. A chunk keeps its place
wherever it is sent. After the last step, every chunk on every device holds each contribution once.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

import attrs
import numpy as np
import numpy.typing as npt

from distcore.comm.topology import Groups


def _column(values: npt.ArrayLike) -> np.ndarray:
    column = np.asarray(values, np.int32).view()
    column.flags.writeable = False
    return column


def _as_starts(starts: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(int, starts))


def _as_groups(groups: Iterable[Iterable[int]]) -> Groups:
    return tuple(tuple(map(int, group)) for group in groups)


@attrs.frozen(eq=False)
class Round:
    """Transfers that happen at once. Each device sends at most one and receives at most one.

    Transfer i takes `width` chunks from `starts[i]` on, as they were before the round, from `sources[i]` to
    `destinations[i]`. They are arrays, because a ring of 1,024 devices has two million transfers.
    """

    sources: np.ndarray = attrs.field(converter=_column)
    destinations: np.ndarray = attrs.field(converter=_column)
    starts: np.ndarray = attrs.field(converter=_column)
    width: int = attrs.field(default=1, kw_only=True)
    add: bool = attrs.field(kw_only=True)
    """Whether what arrives is combined with the destination's chunks, or replaces them."""
    on_cpu: bool = attrs.field(default=False, kw_only=True)
    """Whether the chunks travel, and are combined, in the memory of the host and not of the device."""

    def transfers(self) -> list[tuple[int, int, int]]:
        """Return each transfer's source, destination and first chunk."""
        columns = (column.tolist() for column in (self.sources, self.destinations, self.starts))
        return list(zip(*columns, strict=True))


Kind: TypeAlias = Literal["all_reduce", "broadcast", "reduce_scatter", "all_gather"]


@attrs.frozen
class Collective:
    """The backend's own collective within each of some groups, on `width` chunks from that group's start.

    A broadcast comes from a group's first member. To scatter and to gather, `width` is the size of every
    group, and member j has chunk j of them; after a reduce-scatter its other chunks hold nothing of use.
    """

    kind: Kind
    groups: Groups = attrs.field(converter=_as_groups)
    starts: tuple[int, ...] = attrs.field(
        default=attrs.Factory(lambda self: (0,) * len(self.groups), takes_self=True), converter=_as_starts
    )
    width: int = attrs.field(default=1, kw_only=True)
    shared: bool = attrs.field(default=False, kw_only=True)
    """Whether shared memory stands in for the backend's engine, where it can."""

    def as_rounds(self) -> list[Round]:
        """Return transfers with the same effect, for code that cannot form these groups."""
        if self.kind in ("reduce_scatter", "all_gather"):
            return [self._shifted(shift) for shift in range(1, self.width)]
        strides = [1 << level for level in range((max(map(len, self.groups)) - 1).bit_length())]
        up = [self._branches(stride, add=True) for stride in strides if self.kind == "all_reduce"]
        return up + [self._branches(stride, add=False) for stride in reversed(strides)]

    def _shifted(self, shift: int) -> Round:
        add = self.kind == "reduce_scatter"
        moves = [
            (group[j], group[(j + shift) % self.width], start + (j + shift * add) % self.width)
            for group, start in self._each()
            for j in range(self.width)
        ]
        return Round(*zip(*moves, strict=True), add=add)

    def _branches(self, stride: int, add: bool) -> Round:
        """Return one level of a binomial tree, towards the root when adding and otherwise away from it."""
        moves = [
            (group[j], group[j - stride], start) if add else (group[j - stride], group[j], start)
            for group, start in self._each()
            for j in range(stride, len(group), 2 * stride)
        ]
        return Round(*zip(*moves, strict=True), width=self.width, add=add)

    def _each(self) -> Iterator[tuple[Sequence[int], int]]:
        return zip(self.groups, self.starts, strict=True)


Step: TypeAlias = Round | Collective


def _as_steps(steps: Iterable[Step]) -> tuple[Step, ...]:
    return tuple(steps)


@attrs.frozen(eq=False)
class Schedule:
    """The steps of an all-reduce among some devices."""

    devices: int
    chunks: int
    steps: tuple[Step, ...] = attrs.field(converter=_as_steps)
