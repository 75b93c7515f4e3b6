"""Proving a schedule by running it on symbols.

In place of numbers, each chunk on each device holds the set of devices whose contributions it sums, as bits,
and a label for the addition that produced it. Nothing is sampled or hashed, so a pass is a proof.
"""

from typing import NoReturn, get_args

import numpy as np

from distcore.allreduce.schedule import Collective, Kind, Round, Schedule, Step
from distcore.errors import ArgumentError

MAX_CELLS = 1 << 25
"""The limit on the number of devices times the number of chunks."""
_WORDS_AT_ONCE = 1 << 22
"""Contributions are followed a block at a time, so that memory stays near 32 MiB."""
_SPENT = -1
"""The label of a chunk that a reduce-scatter has left with nothing of use."""


def verify(schedule: Schedule) -> None:
    """Show that every device ends with each contribution exactly once, and all with the same bits.

    Otherwise raise an `ArgumentError` that says where it goes wrong. Steps are counted from 0.
    """
    devices, chunks = schedule.devices, schedule.chunks
    if min(devices, chunks) < 1 or devices * chunks > MAX_CELLS:
        raise ArgumentError(
            f"The schedule has {devices} devices and {chunks} chunks. "
            f"Give at least one of each, and keep their product within {MAX_CELLS}."
        )
    for number, step in enumerate(schedule.steps):
        if fault := _fault(step, devices, chunks):
            raise ArgumentError(f"Step {number} of the schedule is malformed: {fault}.")
    block = 64 * max(_WORDS_AT_ONCE // (devices * chunks), 1)
    for first in range(0, devices, block):
        state = _State(devices, chunks, range(first, min(first + block, devices)))
        for step in schedule.steps:
            state.run(step)
        state.check_complete()
    state.check_identical()


def _fault(step: Step, devices: int, chunks: int) -> str | None:
    if isinstance(step, Round):
        return _round_fault(step, devices) or _range_fault(step.starts.tolist(), step.width, chunks)
    if isinstance(step, Collective):
        return _collective_fault(step, devices) or _range_fault(list(step.starts), step.width, chunks)
    return f"it is a {type(step).__name__}, not a Round or a Collective"


def _round_fault(step: Round, devices: int) -> str | None:
    shapes = [column.shape for column in (step.sources, step.destinations, step.starts)]
    if len(set(shapes)) > 1 or step.sources.ndim != 1 or not step.sources.size:
        return f"its sources, destinations and starts must be equally long and not empty, but are {shapes}"
    if (loops := step.sources[step.sources == step.destinations]).size:
        return f"device {loops[0]} sends to itself"
    fault = _device_fault(step.sources, devices, "sends")
    return fault or _device_fault(step.destinations, devices, "receives")


def _collective_fault(step: Collective, devices: int) -> str | None:
    if step.kind not in get_args(Kind):
        return f"its kind is {step.kind!r}, not one of {', '.join(get_args(Kind))}"
    if not step.groups or not all(step.groups) or len(step.starts) != len(step.groups):
        return (
            f"it has {len(step.groups)} groups and {len(step.starts)} starts; each needs members and a start"
        )
    if step.kind in ("reduce_scatter", "all_gather"):
        for group in step.groups:
            if len(group) != step.width:
                return f"the group of device {group[0]} has {len(group)} members for {step.width} chunks"
    return _device_fault(np.concatenate(step.groups), devices, "takes part")


def _device_fault(members: np.ndarray, devices: int, verb: str) -> str | None:
    ordered = np.sort(members)
    if ordered[0] < 0 or ordered[-1] >= devices:
        return f"device {ordered[0 if ordered[0] < 0 else -1]} {verb}, but they run from 0 to {devices - 1}"
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    return f"device {repeated[0]} {verb} more than once" if repeated.size else None


def _range_fault(starts: list[int], width: int, chunks: int) -> str | None:
    if width < 1:
        return f"its width is {width}, not 1 or more"
    low, high = min(starts), max(starts) + width - 1
    if low < 0 or high >= chunks:
        return f"it moves chunk {low if low < 0 else high}, but they run from 0 to {chunks - 1}"
    return None


class _State:
    """What every chunk holds of some devices' contributions. Chunk c of device d is cell d * chunks + c."""

    def __init__(self, devices: int, chunks: int, followed: range) -> None:
        self._devices, self._chunks, self._followed = devices, chunks, followed
        places = np.arange(len(followed))
        sets = np.zeros((devices, chunks, -(-len(followed) // 64)), np.uint64)
        sets[followed, :, places // 64] = (np.uint64(1) << (places % 64).astype(np.uint64))[:, None]
        self._everyone = np.bitwise_or.reduce(sets[:, 0])
        self._sets = sets.reshape(devices * chunks, -1)
        self._labels = np.repeat(np.arange(devices), chunks)
        """(s + 1) * devices + d for the sum that device d forms in step s, and d for its own input."""
        self._step = 0

    def run(self, step: Step) -> None:
        if isinstance(step, Round):
            chunks = step.starts[:, None] + np.arange(step.width)
            move = self._add if step.add else self._copy
            move(self._cells(step.sources, chunks), self._cells(step.destinations, chunks))
        else:
            for group, start in zip(step.groups, step.starts, strict=True):
                self._collective(step.kind, self._cells(np.array(group), start + np.arange(step.width)))
        self._step += 1

    def _cells(self, devices: np.ndarray, chunks: np.ndarray) -> np.ndarray:
        return devices[:, None] * self._chunks + chunks

    def _collective(self, kind: Kind, cells: np.ndarray) -> None:
        """Run one group's collective, on a row of cells for each member."""
        if kind in ("all_reduce", "reduce_scatter"):
            for row in cells[1:]:
                self._add(row, cells[0])
        self._copy(cells.diagonal() if kind == "all_gather" else cells[0], cells)
        if kind == "reduce_scatter":
            others = cells[~np.eye(len(cells), dtype=bool)]
            self._sets[others], self._labels[others] = 0, _SPENT

    def _copy(self, sources: np.ndarray, destinations: np.ndarray) -> None:
        self._check_usable(sources)
        self._sets[destinations] = self._sets.take(sources, axis=0)
        self._labels[destinations] = self._labels[sources]

    def _add(self, sources: np.ndarray, destinations: np.ndarray) -> None:
        self._check_usable(sources)
        self._check_usable(destinations)
        arriving, held = self._sets.take(sources, axis=0), self._sets.take(destinations, axis=0)
        if (twice := arriving & held).any():
            place, contributor = self._first(twice)
            self._refuse(
                destinations.flat[place],
                f"gets the contribution of device {contributor} a second time in step {self._step}, "
                f"from device {sources.flat[place] // self._chunks}",
            )
        self._sets[destinations] = arriving | held
        self._labels[destinations] = (self._step + 1) * self._devices + destinations // self._chunks

    def _check_usable(self, cells: np.ndarray) -> None:
        if (spent := cells[self._labels[cells] == _SPENT]).size:
            self._refuse(spent[0], f"is used in step {self._step}, but a reduce-scatter left nothing in it")

    def check_complete(self) -> None:
        if (missing := self._sets ^ self._everyone).any():
            cell, contributor = self._first(missing)
            self._refuse(cell, f"ends without the contribution of device {contributor}: {self._origin(cell)}")

    def check_identical(self) -> None:
        labels = self._labels.reshape(self._devices, self._chunks)
        if (different := np.flatnonzero(labels != labels[0])).size:
            cell = int(different[0])
            self._refuse(
                cell,
                f"may differ in its last bits from device 0's: {self._origin(cell)}, and on device 0 "
                f"{self._origin(cell % self._chunks)}. Sum each chunk in one place, and copy it from there",
            )

    def _first(self, sets: np.ndarray) -> tuple[int, int]:
        """Return the flat position of the first set that is not empty, and its first member."""
        place, word = divmod(int(np.flatnonzero(sets)[0]), sets.shape[-1])
        bits = int(sets.reshape(-1, sets.shape[-1])[place, word])
        return place, self._followed[64 * word + (bits & -bits).bit_length() - 1]

    def _origin(self, cell: int) -> str:
        if self._labels[cell] == _SPENT:
            return "a reduce-scatter left nothing in it"
        after, device = divmod(int(self._labels[cell]), self._devices)
        if after == 0:
            return f"it holds only the input of device {device}"
        return f"it holds the sum that device {device} formed in step {after - 1}"

    def _refuse(self, cell: int, fault: str) -> NoReturn:
        device, chunk = divmod(int(cell), self._chunks)
        raise ArgumentError(f"The schedule is not an all-reduce: chunk {chunk} of device {device} {fault}.")
