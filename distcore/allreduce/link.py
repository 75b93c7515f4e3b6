"""Carrying out a schedule's steps for the devices that one process owns."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distcore.allreduce.schedule import Collective
from distcore.comm.group import Group, Peers
from distcore.comm.widening import combine
from distcore.tensors import Tensor

Pairs = tuple[tuple[int, int], ...]
Values = dict[int, Tensor]
"""A tensor for some of this process's devices, by their numbers in the all-reduce."""


class Link:
    """Moves data between devices: by copies within this process, and by its transports to others.

    Those transports serve a process's first device, so data for another process passes through it.

    Attributes:
        devices: The framework's device for each of this process's members.
    """

    def __init__(self, processes: Peers, devices: Sequence[Any]) -> None:
        """Every process has as many members as this one has `devices`, numbered process by process."""
        self.processes = processes
        self.ops = processes.ops
        self._each = len(devices)
        self.devices = dict(enumerate(devices, processes.index * self._each))
        self._first = devices[0]
        self._move = self.ops.devices.move

    def place(self, member: int, on_cpu: bool = False) -> Any:
        """Return where one of this process's members computes."""
        return self.ops.devices.cpu if on_cpu else self.devices[member]

    def send(self, messages: Values, pairs: Pairs, filler: Callable[[], Tensor], on_cpu: bool) -> Values:
        """Deliver each source's message, and return what this process's members receive.

        All messages have one shape and dtype, as has `filler()`, which a process with none to send passes.
        """
        arrived = {b: messages[a] for a, b in pairs if a in self.devices and b in self.devices}
        port = self.ops.devices.cpu if on_cpu else self._first
        filler = functools.cache(filler) if len(waves := _waves(pairs, self._each)) > 1 else filler
        for wave in waves:
            source = next((a for a, _ in wave if a in self.devices), None)
            message = self._move(filler() if source is None else messages[source], port)
            between = [(a // self._each, b // self._each) for a, b in wave]
            result = self.processes.fastest([message]).permute(message, between)
            arrived.update({b: result for _, b in wave if b in self.devices})
        return {member: self._move(tensor, self.place(member, on_cpu)) for member, tensor in arrived.items()}

    def collective(self, step: Collective, group: Sequence[int], values: Values, op: str) -> Values:
        """Run a step within one group, of which `values` has this process's members.

        To scatter or gather, a group has at most one member in each process.
        """
        owners = tuple(dict.fromkeys(member // self._each for member in group))
        if step.kind == "all_reduce":
            values = self.reduce_locally(values, op, native=not step.shared)
            if len(owners) == 1:
                return values
        tensor = values[next(member for member in group if member in values)]
        if len(owners) > 1:
            tensor = self._move(tensor, self._first)
            peers = self.processes.within((owners,))
            tensor = call(peers.fastest([tensor]) if step.shared else peers.native, step, tensor, op)
        return self.spread(tensor, list(values))

    def reduce_locally(self, values: Values, op: str, native: bool) -> Values:
        """All-reduce among some of this process's members, by the framework's collective if it has one."""
        if len(values) == 1:
            return values
        devices = [self.devices[member] for member in values]
        results = self.ops.devices.all_reduce(list(values.values()), devices, op) if native else None
        if results is None:
            return self.spread(self.total(values, op), list(values))
        return dict(zip(values, results, strict=True))

    def total(self, values: Mapping[int, Tensor], op: str) -> Tensor:
        """Combine some of this process's members' tensors on the first one's device."""
        device = self.devices[next(iter(values))]
        with self.ops.devices.scope(device):
            moved = (self._move(tensor, device) for tensor in values.values())
            return functools.reduce(lambda own, arrived: combine(self.ops, own, arrived, op), moved)

    def spread(self, tensor: Tensor, members: Sequence[int]) -> Values:
        """Give some members a tensor, each in memory of its own. The first may get the argument."""
        moved = {member: self._move(tensor, self.devices[member]) for member in members}
        return {m: self.ops.copy(t) if t is tensor and m != members[0] else t for m, t in moved.items()}


def call(group: Group, step: Collective, rows: Tensor, op: str) -> Tensor:
    """Run a step's collective on the chunks that this member gives, and return those that it gets."""
    if step.kind == "all_reduce":
        return group.all_reduce([rows], op)[0]
    if step.kind == "broadcast":
        return group.broadcast([rows], 0)[0]
    return (
        group.reduce_scatter(rows, op)[None] if step.kind == "reduce_scatter" else group.all_gather(rows[0])
    )


@functools.lru_cache(maxsize=4096)
def _waves(pairs: Pairs, each: int) -> list[list[tuple[int, int]]]:
    """Sort the transfers between processes into sets in which each process sends and receives at most one."""
    waves: list[tuple[set[int], set[int], list[tuple[int, int]]]] = []
    for a, b in pairs:
        if (sender := a // each) != (receiver := b // each):
            wave = next((w for w in waves if sender not in w[0] and receiver not in w[1]), None)
            if wave is None:
                waves.append(wave := (set(), set(), []))
            wave[0].add(sender)
            wave[1].add(receiver)
            wave[2].append((a, b))
    return [wave for _, _, wave in waves]
