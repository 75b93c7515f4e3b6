"""One timeline of all processes and all attempts, in the Chrome trace format that Perfetto reads."""

import contextlib
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from distcore.cluster.journal import Event
from distcore.errors import ArgumentError
from distcore.launch.group import WorkerGroup
from distcore.launch.nodes import NodeStore
from distcore.launch.summary import Arrivals, TraceSummary

_EVENTS_IN_A_PIECE = 2000
_OPENING = '{"displayTimeUnit":"ms","traceEvents":[\n'
_CLOSING = "\n]}\n"

Reading = tuple[int, int]
"""Another node's clock and node 0's, at one moment."""


class Trace:
    """Node 0 writes the file, to which every node contributes. All nodes make the same calls.

    Events pass through in pieces, and wait on disk until it is known who came last to each collective.
    """

    def __init__(self, path: str, nodes: NodeStore) -> None:
        self.summary = TraceSummary()
        self.error: OSError | None = None
        """Why the file is incomplete."""
        self._nodes = nodes
        self._origin = time.monotonic_ns()
        self._readings: dict[int, Reading] = {}
        self._ids: dict[tuple[str, ...], int] = {}
        self._separator = ""
        self._path = path
        self._sealed_at = 0
        self._file: IO[bytes] | None = None
        if nodes.number == 0:
            try:
                _check_replaceable(path)
                self._file = open(path, "wb")  # noqa: SIM115
                self._file.write(_OPENING.encode())
                self._seal(self._file)
            except (OSError, ValueError) as error:
                self.close()
                raise ArgumentError(
                    f"Cannot write the trace to {path!r}: {error}. Name another file."
                ) from None

    def begin(self) -> None:
        """Call this just before an attempt's processes start."""
        self._readings = self._nodes.read_clocks()

    def add(self, group: WorkerGroup, ending: str) -> None:
        """Add an attempt whose processes have ended, with the reason if it failed."""
        now = time.monotonic_ns()
        later = self._nodes.read_clocks()
        clocks = {node: _clock(first, later.get(node, first)) for node, first in self._readings.items()}
        arrivals = Arrivals()
        with contextlib.ExitStack() as stack:
            spool = None
            with self._noting_errors():
                spool = self._file and stack.enter_context(tempfile.TemporaryFile("w+"))

            def take(node: int, piece: Any) -> None:
                name, rank, ended, rows = piece
                clock = clocks.get(node, int)
                events = [Event(*row) for row in rows]
                events = [e._replace(start=clock(e.start), end=e.end and clock(e.end)) for e in events]
                if rank is not None:
                    arrivals.add(rank, name, events)
                with self._noting_errors():
                    if spool:
                        spool.write(json.dumps([name, rank, clock(ended), events]) + "\n")

            self._nodes.collect(_pieces(group), take)
            with self._noting_errors():
                if spool and self._file and not self.error:
                    spool.seek(0)
                    self._write_attempt(map(json.loads, spool), arrivals)
                    if ending:
                        self._write({"ph": "i", "s": "g", "name": ending, "ts": self._micros(now)})
                    self._seal(self._file)

    def close(self) -> None:
        """Close the file, without any attempt that is only partly in it."""
        if self._file:
            with self._noting_errors():
                self._file.close()
        if self._sealed_at:
            with contextlib.suppress(OSError), open(self._path, "r+b") as file:
                file.seek(self._sealed_at)
                file.write(_CLOSING.encode())
                file.truncate()

    def _write_attempt(self, pieces: Iterator[Any], arrivals: Arrivals) -> None:
        for name, own in itertools.groupby(pieces, key=lambda piece: piece[0]):
            self._id(name)
            self.summary.begin(name)
            for _, rank, ended, rows in own:
                for event in itertools.starmap(Event, rows):
                    end = event.end or max(ended, event.start)
                    wait = arrivals.awaited(name, event, end) if rank is not None and event.turn else None
                    self._write_event(name, event, end, wait)
                self._nodes.poll()

    def _write_event(self, name: str, event: Event, end: int, wait: tuple[str, int] | None) -> None:
        place = {"pid": self._id(name), "tid": self._id(name, event.track)}

        def write(title: str, category: str, until: int, args: dict[str, Any]) -> None:
            # Whole microseconds, since viewers drop a slice that outlasts its parent by a rounding error.
            start = self._micros(event.start)
            times = {"ts": start, "dur": self._micros(until) - start}
            self._write({"ph": "X", "name": title, "cat": category, **place, **times, "args": args})

        args: dict[str, Any] = {} if event.end else {"unfinished": True}
        if event.turn:
            args |= {"bytes": event.nbytes, "algorithm": event.algorithm, "ranks": event.ranks}
            args |= {"number": event.turn, "line": event.line}
        write(event.name, "collective" if event.turn else "span", end, args)
        self.summary.count(name, event, end)
        if wait:
            awaited, until = wait
            write("waiting", "waiting", until, {"for": awaited})
            self.summary.count_wait(name, awaited, event.start, until)

    def _id(self, *path: str) -> int:
        """Return the id of a process, or of one of its tracks. Perfetto reserves 0."""
        if path not in self._ids:
            number = self._ids[path] = len(self._ids) + 1
            kind, place = "process", {"pid": number}
            if len(path) > 1:
                kind, place = "thread", {"pid": self._id(path[0]), "tid": number}
            self._write({"ph": "M", "name": f"{kind}_name", **place, "args": {"name": path[-1]}})
            self._write({"ph": "M", "name": f"{kind}_sort_index", **place, "args": {"sort_index": number}})
        return self._ids[path]

    def _micros(self, nanoseconds: int) -> int:
        return (nanoseconds - self._origin) // 1000

    def _write(self, event: dict[str, Any]) -> None:
        if self._file:
            self._file.write((self._separator + json.dumps(event, separators=(",", ":"))).encode())
            self._separator = ",\n"

    def _seal(self, file: IO[bytes]) -> None:
        """Leave a whole document, in case the launcher is killed before it adds more."""
        end = file.tell()
        file.write(_CLOSING.encode())
        file.flush()
        self._sealed_at = file.seek(end)

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # The other nodes must still be heard, and the job may go on.
            self.error = self.error or error


def _pieces(group: WorkerGroup) -> Iterator[Any]:
    for worker, region in zip(group.workers, group.journal.regions, strict=True):
        events = region.events()
        for first in range(0, len(events) or 1, _EVENTS_IN_A_PIECE):
            yield (
                worker.name,
                worker.rank,
                group.ends[worker.name],
                events[first : first + _EVENTS_IN_A_PIECE],
            )


def _clock(first: Reading, last: Reading) -> Callable[[int], int]:
    """Return a function from a node's time to node 0's. Two readings take out a steady drift too."""
    rate = (last[1] - first[1]) / (last[0] - first[0]) if last != first else 1.0
    return lambda theirs: first[1] + int((theirs - first[0]) * rate)


def _check_replaceable(path: str) -> None:
    """Only an earlier trace is overwritten. If --trace is taken for a flag, the path is the user's script."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(len(_OPENING)) not in (b"", _OPENING.encode()):
                raise ValueError(
                    "it exists and is not a trace, and --trace takes the name of a file to write"
                )
