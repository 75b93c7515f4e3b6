"""Reading a set of connections, and detecting the peers that are lost.

A peer is lost in one of three ways:

- Its connection closes. The kernel sees to that when a process dies.
- Its host stops answering the kernel's probes. This works even if the peer is paused or holds the GIL.
- It sends no heartbeat in time. This also finds a process that is frozen.
"""

import contextlib
import math
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from distcore.control import pauses
from distcore.control.connection import Connection, UnreachableError, encode

HOST_SILENCE_SECONDS = 20.0
"""For how long a host may be out of reach."""

_HEARTBEAT = None
_CHECK_SECONDS = 1.0
_FLUSH_SECONDS = 0.01


class Monitor:
    """Connections to numbered peers. Any thread may send, and one thread polls."""

    def __init__(
        self,
        on_message: Callable[[int, Any], None],
        on_lost: Callable[[int, OSError], None],
        *,
        probe_hosts: bool = False,
    ) -> None:
        """`poll` calls the two functions. With `probe_hosts`, a silent host loses its peers."""
        self.connections: dict[int, Connection] = {}
        self.heard: dict[int, float] = {}
        """When each peer last sent anything."""
        self._on_message = on_message
        self._on_lost = on_lost
        self._probe_hosts = probe_hosts
        self._heartbeat_timeout = math.inf
        self._selector = selectors.PollSelector()
        self._sending = threading.Lock()
        self._backlog: set[int] = set()
        """The peers for which some data did not fit into the socket."""
        self._next_check = self._last_heartbeat = 0.0
        self._running = contextlib.ExitStack()

    def add(self, peer: int, connection: Connection) -> None:
        """Take over a connection."""
        if self._probe_hosts:
            connection.keep_alive(idle=5, interval=3)
        self.connections[peer], self.heard[peer] = connection, time.monotonic()
        self._selector.register(connection.socket, selectors.EVENT_READ, peer)

    def drop(self, peer: int) -> None:
        """Close the connection to a peer, if there is one."""
        with self._sending:
            if connection := self.connections.pop(peer, None):
                self._selector.unregister(connection.socket)
                connection.close()

    def lose(self, peer: int, error: OSError) -> None:
        """Drop a peer, and report it as lost."""
        self.drop(peer)
        self._on_lost(peer, error)

    def send(self, peers: Iterable[int], value: Any, seconds: float = 0.0) -> list[int]:
        """Encode a value once and send it to some peers, waiting at most `seconds` for each.

        Return the peers that had no room for it; `poll` sends them the rest. A broken connection is no error
        here. `poll` reports it, after the messages that the peer sent before.
        """
        return self._write(list(peers), encode(value), seconds)

    def send_heartbeat(self, interval: float) -> None:
        """Tell all peers that this process is alive, unless that was done within `interval` seconds."""
        if time.monotonic() > self._last_heartbeat + interval:
            self._last_heartbeat = time.monotonic()
            self.send(self.connections, _HEARTBEAT)

    def require_heartbeats(self, timeout: float) -> None:
        """From now on, lose a peer that sends nothing for `timeout` seconds."""
        self.heard = dict.fromkeys(self.heard, time.monotonic())
        self._heartbeat_timeout = timeout

    def poll(self, seconds: float = 0.0, only: int | None = None) -> bool:
        """Handle the next message of each peer that has one, or of `only` that peer. Return whether any had.

        It waits for the first for at most `seconds`, and at most a second.
        """
        seconds = min(seconds, pauses.READ_EVERY_SECONDS)
        if self._backlog and self._write(list(self._backlog), b"", 0.0):
            seconds = min(seconds, _FLUSH_SECONDS)
        if only is None:
            ready = [key.data for key, _ in self._selector.select(seconds) if key.data is not None]
            handled = [self._read(peer, 0.0) for peer in ready if peer in self.connections]
        else:
            handled = [self._read(only, time.monotonic() + seconds)]
        if pauses.read_clock() > self._next_check:
            self._next_check = time.monotonic() + _CHECK_SECONDS
            self._detect_silence(list(self.connections) if only is None else [only])
        return any(handled)

    def start(self, tick: Callable[[], None], interval: float) -> None:
        """Poll on a thread until `close`. It calls `tick` after each poll, and at least every `interval`."""
        stopped, (wakeup, waker) = threading.Event(), socket.socketpair()
        self._selector.register(wakeup, selectors.EVENT_READ)

        def run() -> None:
            while not stopped.is_set():
                self.poll(interval)
                tick()

        thread = threading.Thread(target=run, name="distcore-monitor", daemon=True)
        thread.start()
        for step in (wakeup.close, waker.close, thread.join, lambda: waker.send(b"!"), stopped.set):
            self._running.callback(step)  # They run in reverse.

    def close(self) -> None:
        """End the thread, if there is one, and drop the connections."""
        self._running.close()
        for peer in list(self.connections):
            self.drop(peer)

    def _write(self, peers: list[int], message: bytes, seconds: float) -> list[int]:
        with self._sending:
            for peer in peers:
                self._backlog.discard(peer)
                try:
                    self.connections[peer].write(message, seconds)
                except TimeoutError:
                    self._backlog.add(peer)
                except (OSError, KeyError):
                    pass
            return [peer for peer in peers if peer in self._backlog]

    def _read(self, peer: int, deadline: float) -> bool:
        try:
            message = self.connections[peer].receive(deadline)
        except TimeoutError:
            return False
        except OSError as error:
            self.lose(peer, error)
            return False
        self.heard[peer] = time.monotonic()
        if message is not _HEARTBEAT:
            self._on_message(peer, message)
        return True

    def _detect_silence(self, peers: list[int]) -> None:
        for peer in peers:
            if (connection := self.connections.get(peer)) is None:
                continue
            if self._probe_hosts and connection.host_silence() > HOST_SILENCE_SECONDS:
                self.lose(peer, UnreachableError())
            elif pauses.seconds_since(self.heard[peer]) > self._heartbeat_timeout:
                self.lose(peer, TimeoutError())
