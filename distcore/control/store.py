"""The rendezvous of some numbered processes, and exchanges of small JSON values among them.

Member 0 listens, and every other member keeps one connection to it. An exchange is one message from each
member and one reply, which is encoded once. Member 0 combines the values, so the reply can be small.
A large one, such as a table with an entry for each member, goes through `Store.relay` if there is one.
"""

import collections
import contextlib
import errno
import itertools
import json
import os
import resource
import secrets
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from distcore.cluster import Cluster, interfaces
from distcore.cluster import environment as env
from distcore.cluster.address import LOOPBACK, Address
from distcore.cluster.detection import rendezvous_place
from distcore.control import pauses
from distcore.control.connection import Connection
from distcore.control.listener import Endpoint, Listener, connect, listen
from distcore.control.monitor import Monitor
from distcore.errors import ClusterError, CommunicationError, CommunicationTimeoutError

Combine: TypeAlias = Callable[[dict[int, Any]], Any]
"""Makes one JSON value of the members' values, which it gets by number and in order. It must not raise."""
Reduce: TypeAlias = Callable[[Any, Combine], Any]
"""See `Store.reduce`."""

# Only member 0 knows who is missing, so the others wait this much longer for its error.
_ERROR_SECONDS = 2.0
_REFUSAL_SECONDS = 1.0
_SOCKETS_PER_MEMBER = 8
"""A generous guess. Besides member 0's one, each group of an engine such as gloo has one on every rank."""
_OTHER_DESCRIPTORS = 64
_SMALL_BYTES, _MOST_BYTES = 256, 64 << 10
"""A reply is relayed if it has more than the first, and all its copies together more than the second."""
_RELAYED = object()


class Store:
    """The members may start in any order. Whatever goes wrong, all who have joined get the same error.

    A message is a list that starts with its kind. A subclass may add kinds in `_on_message`.
    """

    noun = "rank"
    """What errors call a member."""
    duty = "starts and calls dc.init"
    """What errors say that a missing member has to do."""
    keeps_listening = False
    """Whether member 0 holds its port after all have joined."""
    probes_hosts = False
    """See `Monitor`."""

    def __init__(self, endpoint: Endpoint, number: int, size: int, timeout: float) -> None:
        self.number = number
        self.size = size
        self.host = LOOPBACK
        """An address of this machine that the other members can reach."""
        self.relay: Callable[[Any], Any] | None = None
        """Returns member 0's JSON value on every member, each of which sends it to only a few."""
        self._endpoint = endpoint
        self._timeout = timeout
        self._title = self.noun.capitalize()
        self._monitor = Monitor(self._on_message, self._on_lost, probe_hosts=self.probes_hosts)
        self._connections = self._monitor.connections
        self._values: dict[int, collections.deque[Any]] = collections.defaultdict(collections.deque)
        self._listener: Listener | None = None
        self._closed = False
        if size == 1:
            return
        self._raise_descriptor_limit()
        try:
            if endpoint.interface:  # A misspelt one is refused before any waiting.
                interfaces.addresses_of(endpoint.interface)
            (self._join if number else self._accept_all)(time.monotonic() + timeout)
            if isinstance(endpoint.place, Address):
                routes = [each.socket.getsockname()[0] for each in self._connections.values()]
                self.host = interfaces.choose(endpoint.interface, min(routes, key=interfaces.is_loopback))
        except BaseException:
            self.close()
            raise

    def name(self, number: int) -> str:
        """Return what an error calls a member at the start of a sentence."""
        return f"{self._title} {number}"

    # All members make the next four calls, in the same order.

    def reduce(self, value: Any, combine: Combine) -> Any:
        """Have member 0 `combine` the members' JSON values, and return the result on every member."""
        if self._closed and self.size > 1:
            raise CommunicationError("This job's connections are closed. Start a new job.")
        if self.number:
            self._send([0], "value", value)
            reply = self._receive(0, time.monotonic())
            return self.relay(None) if self.relay and reply is _RELAYED else reply
        start = time.monotonic()
        values = {number: self._receive(number, start) for number in sorted(self._connections)}
        members = [number for number in values if number in self._connections]
        result = combine({0: _as_received(value)} | {number: values[number] for number in members})
        text = json.dumps(result)
        if self.relay and len(text) > max(_SMALL_BYTES, _MOST_BYTES // self.size):
            self._send(members, "relayed")
            return self.relay(json.loads(text))
        self._send(members, "value", result)
        return json.loads(text)

    def exchange(self, value: Any) -> list[Any]:
        """See `exchange`."""
        return exchange(self.reduce, value)

    def agree(self, setting: str, value: Any) -> None:
        """Raise on every member unless all have the same value."""
        if difference := self.reduce(value, first_to_differ):
            number, first, other = difference
            raise ClusterError(
                f"The {setting} is {first!r} on {self.noun} 0 and {other!r} on {self.noun} {number}. "
                "Make them agree."
            )

    def new_token(self) -> str:
        """Return a new secret that all members share. It is derived from the old one, and never sent."""
        return self._endpoint.sign("token", self.reduce(None, lambda _: secrets.token_hex(32)))

    def interrupt(self) -> None:
        """Make a running exchange raise, and all later ones. Any thread may call this."""
        for connection in list(self._connections.values()):
            connection.interrupt()

    def close(self) -> None:
        """Drop the connections."""
        self._closed = True
        self._stop_listening()
        self._monitor.close()

    # Joining

    def _raise_descriptor_limit(self) -> None:
        """Allow this process as many open files as it may have, if the job is large enough to need that."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted, needed = _SOCKETS_PER_MEMBER * self.size + _OTHER_DESCRIPTORS, self.size + _OTHER_DESCRIPTORS
        if soft == resource.RLIM_INFINITY or soft >= wanted:
            return
        with contextlib.suppress(OSError, ValueError):
            raised = wanted if hard == resource.RLIM_INFINITY else hard
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
        if self.number == 0 and soft < needed:
            raise ClusterError(
                f"{self._title} 0 needs a socket for each of {self.size} {self.noun}s, and may open only "
                f"{soft} files. Raise the hard limit (`ulimit -Hn`) to at least {needed}."
            )

    def _join(self, deadline: float) -> None:
        try:
            self._monitor.add(0, connect(self._endpoint, [self.number, self.size], deadline))
        except OSError as error:
            raise CommunicationTimeoutError(
                f"{self._title} 0 did not answer at {self._endpoint} within {self._timeout:g} s ({error}). "
                f"Check that it {self.duty}."
            ) from None
        Store._receive(self, 0, time.monotonic())

    def _accept_all(self, deadline: float) -> None:
        try:
            listener = self._listener = listen(self._endpoint, deadline)
        except OSError as error:
            remedy = (
                f"Choose a free port, and check that only one process is {self.noun} 0."
                if error.errno == errno.EADDRINUSE
                else f"Give an address of {self.noun} 0's machine and a free port. If the address is "
                f"translated on its way there, name the receiving interface in {env.INTERFACE}."
            )
            raise ClusterError(
                f"{self._title} 0 cannot listen on {self._endpoint}: {error}. {remedy}"
            ) from None
        listener.room += self.size  # All may call at once, and be slow to answer.
        while len(self._connections) < self.size - 1:
            if (caller := listener.accept(deadline)) is None:
                raise self._abort(self._describe_missing(listener), late=True)
            connection, (number, size) = caller
            self._drop_if_closed(number)
            if objection := self._objection(number, size):
                self._refuse(connection, objection)
                raise self._abort(objection)
            self._monitor.add(number, connection)
        if not self.keeps_listening:  # Before any member goes on, since it may come straight back.
            self._stop_listening()
        self._send(self._connections, "value", None)

    def _drop_if_closed(self, number: int) -> None:
        """Make room for a member that was restarted while the others were awaited."""
        try:
            self._connections[number].receive()
        except (KeyError, TimeoutError):
            pass
        except OSError:
            self._monitor.drop(number)

    def _objection(self, number: int, size: int) -> str | None:
        """Return why a caller cannot join, if it cannot."""
        if size != self.size:
            return (
                f"{self._title} {number} expects {size} {self.noun}s and {self.noun} 0 expects {self.size}. "
                "Make them agree."
            )
        if number in self._connections or number not in range(1, size):
            return f"Two processes claim to be {self.noun} {number}. Give each its own."
        return None

    def _refuse(self, connection: Connection, reason: str) -> None:
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.send(["error", reason, False], _REFUSAL_SECONDS)

    def _describe_missing(self, listener: Listener) -> str:
        missing = [str(number) for number in range(1, self.size) if number not in self._connections]
        more = f" and {len(missing) - 20} more" if len(missing) > 20 else ""
        text = (
            f"{self._title} {', '.join(missing[:20])}{more} did not join the job at {self._endpoint} within "
            f"{self._timeout:g} s. Check that every {self.noun} {self.duty}."
        )
        if listener.refused:
            text += f" Callers turned away for another job or another {env.TOKEN}: {listener.refused}."
        return text

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    # Messages

    def _send(self, members: Iterable[int], *message: Any) -> None:
        self._monitor.send(members, message, self._timeout)

    def _receive(self, number: int, start: float) -> Any:
        """Return a member's next value. If it has left, or is late counting from `start`, end the job."""
        limit = self._timeout + _ERROR_SECONDS * bool(self.number)
        while not self._values[number]:
            if number not in self._connections:
                raise self._abort(self._describe_lost(number, late=False))
            handled = self._monitor.poll(limit - pauses.seconds_since(start), only=number)
            if not handled and number in self._connections and pauses.seconds_since(start) > limit:
                raise self._abort(self._describe_lost(number, late=True), late=True)
        return self._values[number].popleft()

    def _on_message(self, sender: int, message: list[Any]) -> None:
        if message[0] == "error":
            raise self._abort(message[1], late=message[2])
        self._values[sender].append(_RELAYED if message[0] == "relayed" else message[1])

    def _on_lost(self, number: int, error: OSError) -> None:
        """Do nothing: `_receive` raises when it needs the member."""

    def _describe_lost(self, number: int, late: bool) -> str:
        if late:
            return f"{self.name(number)} did not answer within {self._timeout:g} s."
        return f"{self.name(number)} has left the job. See its output for the cause."

    def _abort(self, text: str, *, late: bool = False) -> CommunicationError:
        """Close the store and return an error. Member 0 first sends it to the others."""
        if self.number == 0:
            self._send(self._connections, "error", text, late)
        self.close()
        return CommunicationTimeoutError(text) if late else CommunicationError(text)


class RankStore(Store):
    """The store of a job's ranks."""

    def __init__(self, cluster: Cluster, timeout: float, token: str = "") -> None:
        place = rendezvous_place(cluster) if cluster.world_size > 1 else None
        # A job that is known to be on one host needs only loopback.
        interface = os.environ.get(env.INTERFACE) if isinstance(place, Address) else None
        endpoint = Endpoint(place or "", "ranks", token, interface)
        super().__init__(endpoint, cluster.rank, cluster.world_size, timeout)


def exchange(reduce: Reduce, value: Any) -> list[Any]:
    """Return every member's value, in order.

    If they differ, every member gets bytes for every other. Use it only for tables that all need.
    """
    return from_runs(reduce(value, lambda values: to_runs(values.values())))


def first_to_differ(values: dict[int, Any]) -> list[Any] | None:
    """Combine values into the first member whose value is not member 0's, and those two values, if any."""
    return next(([number, values[0], value] for number, value in values.items() if value != values[0]), None)


def _as_received(value: Any) -> Any:
    return json.loads(json.dumps(value))


def to_runs(values: Iterable[Any]) -> list[tuple[int, Any]]:
    """Return JSON values as pairs of a count and a value. If all are equal, the size is constant."""
    runs = (list(run) for _, run in itertools.groupby(values, json.dumps))
    return [(len(run), run[0]) for run in runs]


def from_runs(runs: Iterable[tuple[int, Any]]) -> list[Any]:
    """Undo `to_runs`. Each value is a copy of its own."""
    texts = (text for count, value in runs for text in [json.dumps(value)] * count)
    return list(json.loads(f"[{','.join(texts)}]"))
