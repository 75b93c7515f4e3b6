"""Running a schedule, on any backend.

Code that knows which devices it runs for does only their transfers. Per-device code is the same for every
device, so each device finds its part of a step in a lookup table.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from distcore.allreduce.bundles import Bundle
from distcore.allreduce.link import Link, Pairs, call
from distcore.allreduce.schedule import Collective, Round, Schedule, Step
from distcore.allreduce.verifier import verify
from distcore.comm.group import Peers
from distcore.comm.topology import Topology
from distcore.comm.widening import ARITHMETIC_DTYPES, Widening, combine
from distcore.errors import ArgumentError
from distcore.tensors import Tensor
from distcore.tensors.shapes import look_up

_MOST_DEVICES_PROVED = 64
"""Larger schedules are not verified, because that would delay the first step too long."""


class _Transfers(NamedTuple):
    """One process's part in a round."""

    step: Round
    pairs: Pairs
    sent: list[tuple[int, int]]
    """Each of its members that sends, with the first chunk."""
    received: list[tuple[int, int]]


class Program:
    """A schedule that is ready to run. It works out once what each kind of runner has to do."""

    def __init__(self, schedule: Schedule, topology: Topology) -> None:
        if schedule.devices != topology.size:
            raise ArgumentError(
                f"An algorithm wrote a schedule for {schedule.devices} devices, not {topology.size}."
            )
        if schedule.devices <= _MOST_DEVICES_PROVED:
            verify(schedule)
        self.chunks = schedule.chunks
        self._schedule = schedule
        self._for_owner = functools.cache(self._owner_steps)
        self._for_any_device = functools.cache(self._shared_steps)

    def run(self, peers: Peers, tensor: Tensor, op: str) -> Tensor:
        """Reduce a tensor that is not empty, and leave it as it is."""
        send = functools.partial(self._reduce, peers)
        return Widening(peers.ops, ARITHMETIC_DTYPES, peers.size).reduce(send, tensor, op)

    def _reduce(self, peers: Peers, tensor: Tensor, op: str) -> Tensor:
        ops = peers.ops
        flat = ops.reshape(tensor, (-1,))
        (size,) = ops.shape(flat)
        rows = ops.cut(flat, 0, self.chunks)
        if isinstance(rows, Bundle):
            rows = Bundle(rows.ops, self._run_as_owner(rows.ops.link, rows.parts, op))
        elif peers.uniform or not isinstance(peers.index, int):
            steps = self._for_any_device(peers.split is not None)
            rows = _PerDeviceRun(peers, rows, self.chunks, op).run(steps)
        else:
            link = Link(peers, [ops.devices.of(tensor)])
            (rows,) = self._run_as_owner(link, [rows], op)
        flat = ops.reshape(rows, (-1,))
        is_padded = not isinstance(size, int) or size % self.chunks
        return ops.reshape(flat[:size] if is_padded else flat, ops.shape(tensor))

    def _run_as_owner(self, link: Link, tensors: Sequence[Tensor], op: str) -> list[Tensor]:
        can_split = link.processes.split is not None or link.processes.size == 1
        steps = self._for_owner(tuple(link.devices), can_split)
        return _ProcessRun(link, tensors, self.chunks, op).run(steps)

    def _owner_steps(self, members: tuple[int, ...], can_split: bool) -> list[Collective | _Transfers]:
        def can_call(step: Collective) -> bool:
            alone = all(len({m // len(members) for m in group}) == len(group) for group in step.groups)
            return can_split and (alone or step.kind in ("all_reduce", "broadcast"))

        known: dict[Pairs, Pairs] = {}  # A ring's many rounds have the same pairs, which are kept once.

        def own_part(step: Round) -> _Transfers:
            transfers = step.transfers()
            pairs = tuple((a, b) for a, b, _ in transfers)
            sent = [(a, start) for a, _, start in transfers if a in members]
            received = [(b, start) for _, b, start in transfers if b in members]
            return _Transfers(step, known.setdefault(pairs, pairs), sent, received)

        return [own_part(step) if isinstance(step, Round) else step for step in self._steps(can_call)]

    def _shared_steps(self, can_split: bool) -> list[Step]:
        """Every device runs every operation, so a collective's groups must be equal and leave none out."""
        everyone = {self._schedule.devices}
        return self._steps(
            lambda step: can_split and {len(g) * len(step.groups) for g in step.groups} == everyone
        )

    def _steps(self, can_call: Callable[[Collective], bool]) -> list[Step]:
        """Return the steps, with rounds in place of the collectives that cannot be called."""
        steps: list[Step] = []
        for step in self._schedule.steps:
            steps += [step] if isinstance(step, Round) or can_call(step) else step.as_rounds()
        return steps


class _ProcessRun:
    """Runs a schedule for one process's devices. Chunks are never written to, so they may share memory."""

    def __init__(self, link: Link, tensors: Sequence[Tensor], chunks: int, op: str) -> None:
        self._link = link
        self._ops = link.ops
        self._op = op
        self._count = chunks
        self._chunks: dict[int, list[Tensor]] = {member: [] for member in link.devices}
        for member, rows in zip(link.devices, tensors, strict=True):
            self._write(member, 0, chunks, rows)

    def run(self, steps: Sequence[Collective | _Transfers]) -> list[Tensor]:
        """Take the steps, and return each member's chunks."""
        for step in steps:
            if isinstance(step, Collective):
                self._collective(step)
            else:
                self._transfer(step)
        return [self._read(member, 0, self._count, fresh=True) for member in self._chunks]

    def _transfer(self, part: _Transfers) -> None:
        width, on_cpu = part.step.width, part.step.on_cpu
        messages = {member: self._read(member, start, width, on_cpu) for member, start in part.sent}
        arrived = self._link.send(
            messages, part.pairs, lambda: self._read(next(iter(self._chunks)), 0, width, on_cpu), on_cpu
        )
        for member, start in part.received:
            rows = arrived[member]
            if part.step.add:
                own = self._read(member, start, width, on_cpu)
                with self._ops.devices.scope(self._link.place(member, on_cpu)):
                    rows = combine(self._ops, own, rows, self._op)
            self._write(member, start, width, rows, on_cpu)

    def _collective(self, step: Collective) -> None:
        for group, start in zip(step.groups, step.starts, strict=True):
            places = {member: place for place, member in enumerate(group) if member in self._chunks}
            if places and len(group) > 1:
                values = {m: self._read(m, *_given(step, start, place)) for m, place in places.items()}
                for member, rows in self._link.collective(step, group, values, self._op).items():
                    self._write(member, *_received(step, start, places[member]), rows)

    def _read(self, member: int, start: int, width: int, on_cpu: bool = False, fresh: bool = False) -> Tensor:
        devices, place = self._ops.devices, self._link.place(member, on_cpu)
        chunks = [devices.move(chunk, place) for chunk in self._chunks[member][start : start + width]]
        with devices.scope(place):
            return chunks[0] if width == 1 and not fresh else self._ops.concat(chunks)

    def _write(self, member: int, start: int, width: int, rows: Tensor, on_cpu: bool = False) -> None:
        with self._ops.devices.scope(self._link.place(member, on_cpu)):
            chunks = [rows] if width == 1 else self._ops.split(rows, [1] * width)
        self._chunks[member][start : start + width] = chunks


class _PerDeviceRun:
    """Runs a schedule in code that all devices share. It has no host memory, so ignores `on_cpu`."""

    def __init__(self, peers: Peers, rows: Tensor, chunks: int, op: str) -> None:
        self._peers = peers
        self._ops = peers.ops
        self._rows = rows
        self._count = chunks
        self._op = op

    def run(self, steps: Sequence[Step]) -> Tensor:
        """Take the steps, and return the chunks."""
        for step in steps:
            if isinstance(step, Collective):
                self._collective(step)
            else:
                self._transfer(step)
        return self._rows

    def _transfer(self, step: Round) -> None:
        ops, peers = self._ops, self._peers
        sent, landing, receives = np.zeros((3, peers.size), np.int32)
        sent[step.sources] = landing[step.destinations] = step.starts
        receives[step.destinations] = 1
        message = self._read(sent, step.width)
        # A compiler can order its own transfers, and overlap them with other work.
        group = peers.fastest([message]) if isinstance(peers.index, int) else peers.native
        rows = group.permute(message, [(a, b) for a, b, _ in step.transfers()])
        if step.add or not receives.all():
            own = self._read(landing, step.width)
            rows = combine(ops, own, rows, self._op) if step.add else rows
            rows = rows if receives.all() else ops.xp.where(self._mine(receives) > 0, rows, own)
        self._write(landing, step.width, rows)

    def _collective(self, step: Collective) -> None:
        if len(step.groups[0]) == 1:
            return
        starts, places = np.zeros((2, self._peers.size), np.int32)
        for group, start in zip(step.groups, step.starts, strict=True):
            starts[list(group)], places[list(group)] = start, range(len(group))
        rows, peers = self._read(*_given(step, starts, places)), self._peers.within(step.groups)
        rows = call(peers.fastest([rows]) if step.shared else peers.native, step, rows, self._op)
        self._write(*_received(step, starts, places), rows)

    def _read(self, starts: np.ndarray, width: int) -> Tensor:
        if width == self._count:
            return self._rows
        return self._ops.take(self._rows, self._mine(np.add.outer(starts, range(width))), 0)

    def _write(self, starts: np.ndarray, width: int, rows: Tensor) -> None:
        self._rows = rows if width == self._count else self._ops.put(self._rows, self._mine(starts), rows)

    def _mine(self, table: np.ndarray) -> Tensor:
        return look_up(self._ops, table, self._peers.index, self._rows)


def _given(step: Collective, start: Tensor, place: Tensor) -> tuple[Tensor, int]:
    """Return the first chunk that a member gives to a collective, and how many."""
    return (start + place, 1) if step.kind == "all_gather" else (start, step.width)


def _received(step: Collective, start: Tensor, place: Tensor) -> tuple[Tensor, int]:
    """Return the first chunk that it gets back, and how many."""
    return (start + place, 1) if step.kind == "reduce_scatter" else (start, step.width)
