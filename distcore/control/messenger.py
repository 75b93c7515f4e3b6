"""A rank's listener, and messages between any two ranks over connections that are made when first needed."""

import contextlib
import socket
import threading
import time
from typing import Any, TypeAlias

from distcore.cluster.address import Address, family_of
from distcore.control import pauses
from distcore.control.connection import Connection
from distcore.control.listener import Endpoint, Listener, connect
from distcore.control.store import Store
from distcore.errors import CommunicationError, CommunicationTimeoutError

Channel: TypeAlias = int | str
"""A lane's number, or a name for another use."""

_POLL_SECONDS = 0.1
_CONNECT_SECONDS = 1.0
_CHILDREN = 4
_RELAY = "relay"


class Messenger:
    """Each channel has its own connection from one rank to another, so its messages stay in order.

    Making it is collective.
    """

    def __init__(self, store: Store, timeout: float) -> None:
        self.rank = store.number
        self._timeout = timeout
        self._outgoing: dict[tuple[int, Channel], Connection] = {}
        self._incoming: dict[tuple[int, Channel], Connection] = {}
        self._used: set[Connection] = set()
        self._arrived = threading.Condition()
        self._stopped = self._closed = False
        self._token = store.new_token()
        server = socket.create_server((store.host, 0), family=family_of(store.host), backlog=socket.SOMAXCONN)
        address = Address(store.host, server.getsockname()[1])
        self._listener = Listener(Endpoint(address, f"rank {self.rank}", self._token), [server])
        self._thread = threading.Thread(target=self._accept, name="distcore-listener", daemon=True)
        self._thread.start()
        self._addresses: list[str] = []
        store.relay = self.relay
        try:
            self._addresses = store.reduce(str(address), lambda values: list(values.values()))
        except BaseException:
            self.close()
            raise
        self.addresses = list(map(Address.parse, self._addresses))

    def relay(self, value: Any) -> Any:
        """Return rank 0's JSON value, which travels down a tree. Every rank calls this."""
        start = time.monotonic()
        if self.rank:
            value = self.receive((self.rank - 1) // _CHILDREN, _RELAY, start)
        self._addresses = self._addresses or value  # The first value is the table of addresses itself.
        for child in range(len(self._addresses))[self.rank * _CHILDREN + 1 :][:_CHILDREN]:
            self.send(child, _RELAY, value, start)
        return value

    def connect(self, rank: int, channel: Channel, deadline: float) -> Connection:
        """Return a new connection to a rank, or raise `OSError` at the deadline."""
        endpoint = Endpoint(Address.parse(self._addresses[rank]), f"rank {rank}", self._token)
        return connect(endpoint, [self.rank, channel], deadline)

    def take(self, rank: int, channel: Channel, deadline: float) -> Connection:
        """Hand over the connection that a rank has made with `connect`, or raise `TimeoutError`."""
        with self._arrived:
            if not self._arrived.wait_for(
                lambda: (rank, channel) in self._incoming, deadline - time.monotonic()
            ):
                raise TimeoutError
            return self._incoming.pop((rank, channel))

    def send(self, rank: int, channel: Channel, message: Any, start: float) -> None:
        """Send a JSON value without waiting for the rank to read it. The timeout counts from `start`."""
        while (connection := self._outgoing.get((rank, channel))) is None:
            try:
                self._outgoing[rank, channel] = self.connect(
                    rank, channel, time.monotonic() + _CONNECT_SECONDS
                )
            except ConnectionRefusedError:
                raise self._gone(rank) from None
            except OSError:
                self._check(rank, start)
        # If the rank has gone, `receive` says so, after returning whatever it sent first.
        with contextlib.suppress(OSError):
            connection.send(message, self._timeout)

    def receive(self, rank: int, channel: Channel, start: float) -> Any:
        """Return the next value from a rank. The timeout counts from `start`."""
        while True:
            if (connection := self._incoming.get((rank, channel))) is None:
                self._await_other_than(None, rank, channel)
            else:
                try:
                    message = connection.receive(time.monotonic() + _POLL_SECONDS)
                    self._used.add(connection)
                    return message
                except TimeoutError:
                    pass
                except OSError:
                    if connection in self._used:
                        raise self._gone(rank) from None
                    # The sender timed out during the handshake, and will connect again.
                    self._await_other_than(connection, rank, channel)
            self._check(rank, start)

    def close_channel(self, channel: Channel) -> None:
        """Let the ranks that read a channel know that nothing more will come."""
        for (_, theirs), connection in list(self._outgoing.items()):
            if theirs == channel:
                connection.close()

    def interrupt(self) -> None:
        """Make every wait raise, now and later. Any thread may call this."""
        self._stopped = True

    def close(self) -> None:
        """Stop listening, and drop the connections that were not handed over."""
        self._stopped = self._closed = True
        self._thread.join()
        for connection in [*self._outgoing.values(), *self._incoming.values()]:
            connection.close()

    def _accept(self) -> None:
        with contextlib.closing(self._listener):
            while not self._closed:
                if caller := self._listener.accept(time.monotonic() + _POLL_SECONDS):
                    connection, (rank, channel) = caller
                    with self._arrived:
                        self._incoming[rank, channel] = connection
                        self._arrived.notify_all()

    def _await_other_than(self, old: Connection | None, rank: int, channel: Channel) -> None:
        with self._arrived:
            self._arrived.wait_for(lambda: self._incoming.get((rank, channel)) is not old, _POLL_SECONDS)

    def _check(self, rank: int, start: float) -> None:
        if self._stopped:
            raise CommunicationError(f"Rank {self.rank} left the job while it waited for rank {rank}.")
        if pauses.seconds_since(start) > self._timeout:
            raise CommunicationTimeoutError(
                f"Rank {self.rank} waited {self._timeout:g} s for rank {rank}. That rank is stuck, slow or "
                "skipped the call; if it is only slow, raise the timeout."
            )

    def _gone(self, rank: int) -> CommunicationError:
        return CommunicationError(f"Rank {rank} died, left or gave up while rank {self.rank} needed it.")
