"""Process groups (`Peers`), and the communicators (`Group`) that run their collectives."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from distcore.activity import Site
from distcore.comm.packing import group_indices
from distcore.comm.topology import Groups, Topology
from distcore.control import threads
from distcore.control.checks import INNER, Call, CollectiveChecker, Options
from distcore.control.checks.description import Kind, describe, named, row
from distcore.control.checks.lanes import Checking
from distcore.errors import CommunicationError, MismatchError, UnsupportedError
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.shapes import static_size


class Group(ABC):
    """Collectives among fixed members, over one transport, for every dtype and for non-empty tensors.

    Inputs are left alone unless `overwrite` is set, and then a result may or may not be its input.
    """

    @abstractmethod
    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        """Combine tensors of one dtype. `op` is sum (not of bools), mean (of floats), min or max."""

    @abstractmethod
    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        """Return member `root`'s tensors, which have one dtype."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """Stack the members' tensors along a new first dimension."""

    @abstractmethod
    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        """Give member i the combination of every member's `stacked[i]`."""

    @abstractmethod
    def all_to_all(self, stacked: Tensor) -> Tensor:
        """Give member i every member's `stacked[i]`, stacked in member order."""

    @abstractmethod
    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        """Send along each (source, destination) pair. A member that is no destination gets zeros."""

    @abstractmethod
    def barrier(self) -> None:
        """Return once every member has called this."""

    # Reshaping copies on some frameworks, so a transport that can give a result any shape overrides these.

    def all_gather_rows(self, ops: TensorOps, tensor: Tensor) -> Tensor:
        """Concatenate the members' tensors along the first dimension."""
        return ops.join(self.all_gather(tensor), 0)

    def reduce_scatter_rows(self, ops: TensorOps, tensor: Tensor, members: int, op: str) -> Tensor:
        """Give member i the combination of part i of every member's first dimension, which divides."""
        return self.reduce_scatter(ops.cut(tensor, 0, members), op)


class SoloGroup(Group):
    """Collectives with nobody else: each result is the member's own value."""

    def __init__(self, ops: TensorOps) -> None:
        self._ops = ops

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        return self.broadcast(tensors, 0, overwrite=overwrite)

    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        return [tensor if overwrite else self._ops.copy(tensor) for tensor in tensors]

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._ops.reshape(self._ops.copy(tensor), (1, *self._ops.shape(tensor)))

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        return self._ops.reshape(self._ops.copy(stacked), self._ops.shape(stacked)[1:])

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return self._ops.copy(stacked)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._ops.copy(tensor) if pairs else self._ops.xp.zeros_like(tensor)

    def barrier(self) -> None:
        """There is nobody to wait for."""


@attrs.frozen(eq=False)
class Peers:
    """A process group: the ranks or devices that run a collective together, and their transports."""

    ops: TensorOps
    size: int
    index: Any
    """This participant's place among them: an int, or a scalar tensor in traced per-device code."""
    native: Group
    """Over the framework's own engine."""
    shared: Group | None = None
    """Over shared memory, if all of them are processes that have it in common."""
    uniform: bool = False
    """Whether all their tensors have one shape, as in per-device code. Uneven parts then stay padded."""
    topology: Topology = attrs.field(
        default=attrs.Factory(lambda self: Topology.regular(1, self.size), takes_self=True), kw_only=True
    )
    split: Callable[[Groups], "Peers"] | None = attrs.field(default=None, kw_only=True)
    """See `within`. Without it, a schedule's collectives are carried out as transfers."""
    partly_shared: bool = attrs.field(default=False, kw_only=True)
    """Whether they are on several hosts, and some of them share memory."""
    checker: CollectiveChecker | None = attrs.field(default=None, kw_only=True)
    """Compares their calls, if they are two or more processes."""

    def call(self, name: str, site: Site = None) -> Call:
        """Return the scope of a call that takes several collectives, and is compared once for all of them.

        In it, ``call.describe(options, tensors)`` says what to compare; options are (name, value) pairs.
        """
        return INNER if self.checker is None else self.checker.call(name, site)

    def routine(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope for calls that each training step repeats. Those that are predicted skip the round.

        All members must make a call in such a scope, or none.
        """
        return self._checking(Checking.ROUTINE) if self.predicts else contextlib.nullcontext()

    def agreed(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope for calls that an earlier exchange has settled, which are not compared."""
        return self._checking(Checking.AGREED)

    @property
    def predicts(self) -> bool:
        """Whether comparing a call is slow beside making it, as over sockets or on a GPU."""
        return self.checker is not None and self.checker.may_predict

    @contextlib.contextmanager
    def _checking(self, checking: Checking) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self.checker is not None:
                current = self.checker.lanes.current
                undo.callback(setattr, current, "checking", current.checking)
                current.checking = checking
            yield

    def within(self, groups: Groups) -> "Peers":
        """Return those in this participant's group. In per-device code the groups are equal and cover all."""
        if groups == (tuple(range(self.size)),):
            return self
        if self.split is None:
            raise UnsupportedError("This backend cannot form groups within these peers.")
        return self.split(groups)

    def wrapped(self, wrap: Callable[["Peers", Group], Group], **changes: Any) -> "Peers":
        """Return the same peers with a wrapper around each group, here and `within` them."""
        split = self.split
        return attrs.evolve(
            self,
            native=wrap(self, self.native),
            shared=self.shared and wrap(self, self.shared),
            split=split and (lambda groups: split(groups).wrapped(wrap, **changes)),
            **changes,
        )

    def fastest(self, tensors: Sequence[Tensor]) -> Group:
        """Return shared memory if it can carry these tensors, and otherwise the engine."""
        if self.shared is not None and all(map(self.ops.on_cpu, tensors)):
            return self.shared
        return self.native

    @classmethod
    def over(cls, ops: TensorOps, size: int, index: Any, native: Group | None, **fields: Any) -> "Peers":
        """Return devices that a group connects, for a `Region`. A device that is alone needs no group.

        `fields` may be `shared`, and `split`, the function that does the work of `within`.
        """
        return cls(ops, size, index, native or SoloGroup(ops), **fields)

    @property
    def can_compare(self) -> bool:
        """Whether there are other ranks, and this is the program's own code, in no call of distcore's."""
        if self.checker is None or self.checker.lanes.current.call:
            return False
        return threads.is_owner_thread() or (self.ops.is_in_backward() and threads.acts_for_owner())

    def compare(
        self,
        name: str,
        kinds: Iterable[tuple[str, Kind]] | None = None,
        options: Options = (),
        *,
        always: bool = False,
    ) -> None:
        """Raise `MismatchError` on all ranks unless they give the same name, kinds and options.

        `kinds` are (path, (shape, dtype)) pairs. With `always`, this happens even if the checks are off.
        """
        if self.checker is not None:
            listed = list(kinds or ())
            outline = None if kinds is None else named(path for path, _ in listed)
            self.checker.check(
                describe(name, options, outline, tuple(kind for _, kind in listed)), always=always
            )

    def agrees(self, name: str, checksum: int) -> bool:
        """Return whether all ranks gave the same 64 bits."""
        return self.checker is None or self.checker.agrees(name, checksum)

    def agrees_in_groups(self, name: str, checksums: Mapping["Peers", int]) -> bool:
        """Return whether that holds in all the smaller groups that any rank gives. It takes one round."""
        groups = {peers.checker: checksum for peers, checksum in checksums.items() if peers.checker}
        return self.checker is None or self.checker.agrees_in_groups(name, groups)

    def before_next_call(self, calls: Callable[[], None]) -> None:
        """Put off some calls until this rank makes another, or calls `catch_up`."""
        if self.checker is not None:
            self.checker.lanes.owed.append(calls)

    def catch_up(self) -> None:
        """Make the calls that were put off."""
        if self.checker is not None:
            self.checker.lanes.catch_up()

    def end_job(self, error: MismatchError) -> CommunicationError:
        """Fail all ranks after a mismatch, since this one has launched calls that others never will."""
        return error if self.checker is None else self.checker.lanes.end_job(str(error))

    def poll(self, name: str, value: Any) -> list[Any]:
        """Return every rank's JSON value, or an empty list if they are equal."""
        said = self.checker and self.checker.poll(name, value)
        return [each[0] for each in said or ()]

    def first_difference(self, name: str, values: Mapping[str, Any]) -> tuple[str, int] | None:
        """Return a key whose JSON value is not the first rank's on some rank, and that rank."""
        return first_difference(self.poll(name, values))

    def from_first(self, tensors: Sequence[Tensor], what: str | None = None) -> list[Tensor]:
        """Return the first peer's tensors. Given `what` they are, compare their shapes and dtypes first."""
        if what and self.checker:
            kinds = tuple((tuple(tensor.shape), self.ops.dtype(tensor)) for tensor in tensors)
            self.checker.check(describe(f"copying the {what}", (), row(len(kinds)), kinds), always=True)
        return map_batches(self.ops, lambda some: self.fastest(some).broadcast(some, 0), tensors)


def batches(ops: TensorOps, tensors: Sequence[Tensor]) -> list[list[int]]:
    """Return the positions of tensors that one collective can carry together, leaving out empty ones."""
    keys = [None if static_size(ops, t) == 0 else (ops.dtype(t), ops.on_cpu(t)) for t in tensors]
    return [indices for key, indices in group_indices(keys).items() if key is not None]


def map_batches(
    ops: TensorOps, collective: Callable[[list[Tensor]], list[Tensor]], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Run a collective on each of the `batches`, and return the results in the order of the tensors."""
    results = list(tensors)
    for batch in batches(ops, tensors):
        for i, tensor in zip(batch, collective([tensors[i] for i in batch]), strict=True):
            results[i] = tensor
    return results


def first_difference(said: Sequence[Mapping[str, Any]]) -> tuple[str, int] | None:
    """Return a path at which some rank's entry is not the first one's, and that rank's place."""
    for place, theirs in enumerate(said):
        for path in (*said[0], *theirs):
            if said[0].get(path) != theirs.get(path):
                return path, place
    return None
