"""JSON messages over a socket."""

import contextlib
import errno
import json
import os
import select
import socket
import struct
import sys
import time
import weakref
from typing import Any

MAX_MESSAGE_BYTES = 64 << 20

_LENGTH = struct.Struct("!I")
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
# From Linux's tcp_info: retransmits, probes, backoff, and the milliseconds since the last data and ACK.
_TCP_INFO = struct.Struct("2xBBB47xII")
_NO_ROUTE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


class GarbledError(ConnectionError):
    """What arrived is not a message."""


class UnreachableError(ConnectionError):
    """The other host no longer answers."""

    def __init__(self) -> None:
        super().__init__("the other host no longer answers")


def encode(value: Any) -> bytes:
    """Return a JSON value as a message, which `Connection.write` can send to any number of peers."""
    data = json.dumps(value).encode()
    return _LENGTH.pack(len(data)) + data


class Connection:
    """One end of a connection. One thread may send while another receives.

    Every failure is an `OSError`. A `TimeoutError` loses no data: the next call continues the message.
    """

    def __init__(self, stream: socket.socket) -> None:
        self.socket = stream
        self._received = bytearray()
        self._unsent = bytearray()
        _connections.add(self)
        stream.setblocking(False)
        if stream.family != socket.AF_UNIX:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A host that loses power closes nothing. This fails the connection after a minute and a half.
            self.keep_alive(idle=30, interval=10)

    def keep_alive(self, idle: int, interval: int) -> None:
        """Have the kernel probe the other host after `idle` seconds without traffic. Needs TCP."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in {"TCP_KEEPIDLE": idle, "TCP_KEEPINTVL": interval, "TCP_KEEPCNT": 6}.items():
            if hasattr(socket, name):
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def host_silence(self) -> float:
        """Return the seconds for which the other host's kernel has not answered; off Linux, 0. Needs TCP."""
        if sys.platform != "linux":
            return 0.0
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmits, unanswered_probes, backoff, *milliseconds = _TCP_INFO.unpack(info)
        # A peer whose receive buffer is full is probed ever more rarely. It is fine as long as it answers.
        is_full = backoff and not retransmits and unanswered_probes < 2
        return 0.0 if is_full else float(min(milliseconds) / 1000)

    def send(self, value: Any, seconds: float) -> None:
        """Send a value, waiting at most `seconds` for the other end to make room."""
        self.write(encode(value), seconds)

    def write(self, message: bytes, seconds: float) -> None:
        """Send the rest of any earlier message, and then one from `encode`."""
        self._unsent += message
        deadline = time.monotonic() + seconds
        while self._unsent:
            try:
                del self._unsent[: self.socket.send(self._unsent)]
            except BlockingIOError:
                self._wait(select.POLLOUT, deadline)

    def receive(self, deadline: float = 0.0, limit: int = MAX_MESSAGE_BYTES) -> Any:
        """Return the next value, by default only if it has already arrived."""
        self._fill(_LENGTH.size, deadline)
        (length,) = _LENGTH.unpack_from(self._received)
        if length > limit:
            raise GarbledError(f"a message of {length} bytes is over the limit of {limit}")
        self._fill(_LENGTH.size + length, deadline)
        data, self._received = self._received[_LENGTH.size :], bytearray()
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise GarbledError("a message is not JSON") from None

    def interrupt(self) -> None:
        """Make running and later calls fail, at both ends. Any thread may call this."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Drop the connection."""
        self.socket.close()

    def _fill(self, count: int, deadline: float) -> None:
        while len(self._received) < count:
            try:
                piece = self.socket.recv(min(count - len(self._received), 1 << 20))
            except BlockingIOError:
                self._wait(select.POLLIN, deadline)
                continue
            except OSError as error:
                if error.errno not in _NO_ROUTE:
                    raise
                raise UnreachableError from None
            if not piece:
                raise ConnectionError("the connection was closed")
            self._received += piece

    def _wait(self, event: int, deadline: float) -> None:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out") from None
        if (descriptor := self.socket.fileno()) >= 0:  # Otherwise another thread has just closed it.
            poller = select.poll()
            poller.register(descriptor, event)
            poller.poll(min(seconds, 3600) * 1000)


def _close_inherited() -> None:
    """Close every connection in a forked child, which would otherwise hide its parent's death."""
    for connection in list(_connections):
        connection.close()


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited)


def same_user(stream: socket.socket) -> bool:
    """Whether this user is at the other end of a Unix socket. Linux's abstract ones have no permissions."""
    data = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(data)[1] == os.geteuid())
