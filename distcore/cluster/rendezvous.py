"""How the ranks of a job find each other and exchange small JSON values, without any framework."""

import contextlib
import hmac
import json
import socket
import struct
import time
from typing import Any

from distcore.cluster.address import LOOPBACK, Address
from distcore.cluster.cluster import Cluster
from distcore.errors import ClusterError, CommunicationError, CommunicationTimeoutError

MAX_MESSAGE_BYTES = 64 << 20
_MAX_GREETING_BYTES = 4096
_GREETING_SECONDS = 5.0
# Rank 0 knows who is missing, so the others wait a little longer, for its verdict.
_VERDICT_SECONDS = 2.0
_LENGTH = struct.Struct("!I")


class Rendezvous:
    """One connection from each rank to rank 0, which listens on the coordinator until all have joined."""

    def __init__(self, cluster: Cluster, timeout: float, token: str = "") -> None:
        self._cluster = cluster
        self._timeout = timeout
        self._token = token
        self._links: dict[int, socket.socket] = {}
        self.host = LOOPBACK
        """An address of this machine that the other ranks can reach."""
        if cluster.world_size == 1 or cluster.coordinator is None:
            return
        try:
            (self._admit if cluster.rank == 0 else self._join)(cluster.coordinator)
        except BaseException:
            self.close()
            raise
        self.host = next(iter(self._links.values())).getsockname()[0]

    def exchange(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order. All ranks call this, in the same order."""
        if self._cluster.world_size == 1:
            return [json.loads(json.dumps(value))]
        if not self._links:
            raise CommunicationError("This job's connections are closed. Start a new job.")
        if self._cluster.rank != 0:
            with contextlib.suppress(ConnectionError):  # Rank 0's verdict says more than a broken pipe.
                _send(self._links[0], value)
            return list(self._verdict())
        deadline = time.monotonic() + self._timeout
        values = [value]
        for rank in range(1, self._cluster.world_size):
            try:
                values.append(_receive(self._links[rank], deadline))
            except TimeoutError:
                raise self._abort(
                    f"Rank {rank} did not answer within {self._timeout:g} s.", late=True
                ) from None
            except (OSError, ValueError):
                raise self._abort(f"Rank {rank} has left the job. See its output for the cause.") from None
        self._announce({"values": values})
        return list(json.loads(json.dumps(values)))

    def close(self) -> None:
        """Drop the connections."""
        while self._links:
            self._links.popitem()[1].close()

    def _admit(self, address: Address) -> None:
        deadline = time.monotonic() + self._timeout
        try:
            family = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0][0]
            listener = socket.create_server((address.host, address.port), family=family, backlog=4096)
        except OSError as error:
            raise ClusterError(
                f"Rank 0 cannot listen on {address}: {error}. Choose a free port on rank 0's machine."
            ) from None
        with listener:
            while missing := [r for r in range(1, self._cluster.world_size) if r not in self._links]:
                listener.settimeout(max(deadline - time.monotonic(), 1e-3))
                try:
                    link, _ = listener.accept()
                except TimeoutError:
                    raise self._abort(
                        f"Rank {', '.join(map(str, missing[:20]))} did not join the job at {address} within "
                        f"{self._timeout:g} s. Check that every rank starts and calls dc.init.",
                        late=True,
                    ) from None
                self._greet(link)
        self._announce({"values": []})

    def _greet(self, link: socket.socket) -> None:
        try:
            token, rank, size = _receive(link, time.monotonic() + _GREETING_SECONDS, _MAX_GREETING_BYTES)
            if not hmac.compare_digest(str(token).encode(), self._token.encode()):
                _send(link, {"error": "The coordinator belongs to another job. Give each job its own port."})
                raise ValueError("wrong token")
        except (OSError, ValueError, TypeError, RecursionError):
            link.close()  # A stranger on the port must not end the job.
            return
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        expected = self._cluster.world_size
        if size == expected and rank in range(1, expected) and rank not in self._links:
            self._links[rank] = link
            return
        self._links[-1] = link
        raise self._abort(
            f"Two processes claim to be rank {rank}. Give each its own."
            if size == expected
            else f"Rank {rank} expects {size} processes and rank 0 expects {expected}. Make them agree."
        )

    def _join(self, address: Address) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                link = socket.create_connection((address.host, address.port), self._timeout)
                # Dialling a closed local port can, rarely, connect a socket to itself.
                if link.getsockname() != link.getpeername():
                    break
                link.close()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise CommunicationTimeoutError(
                        f"Rank 0 did not answer at {address} within {self._timeout:g} s ({error}). "
                        "Check that it starts and calls dc.init."
                    ) from None
            time.sleep(0.02)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._links[0] = link
        _send(link, [self._token, self._cluster.rank, self._cluster.world_size])
        self._verdict()

    def _verdict(self) -> Any:
        try:
            reply = _receive(self._links[0], time.monotonic() + self._timeout + _VERDICT_SECONDS)
        except TimeoutError:
            reply = {"error": f"Rank 0 did not answer within {self._timeout:g} s.", "late": True}
        except (OSError, ValueError):
            reply = {"error": "Rank 0 has left the job. See its output for the cause."}
        if "error" in reply:
            self.close()
            raise _failure(reply["error"], reply.get("late", False))
        return reply["values"]

    def _announce(self, message: dict[str, Any]) -> None:
        for link in self._links.values():
            with contextlib.suppress(OSError):  # The next exchange names a rank that has gone.
                link.settimeout(self._timeout)
                _send(link, message)

    def _abort(self, message: str, *, late: bool = False) -> CommunicationError:
        self._announce({"error": message, "late": late})
        self.close()
        return _failure(message, late)


def _failure(message: str, late: bool) -> CommunicationError:
    return CommunicationTimeoutError(message) if late else CommunicationError(message)


def _send(link: socket.socket, value: Any) -> None:
    data = json.dumps(value).encode()
    link.sendall(_LENGTH.pack(len(data)) + data)


def _receive(link: socket.socket, deadline: float, limit: int = MAX_MESSAGE_BYTES) -> Any:
    (length,) = _LENGTH.unpack(_read(link, _LENGTH.size, deadline))
    if length > limit:
        raise ValueError(f"a message of {length} bytes")
    return json.loads(_read(link, length, deadline))


def _read(link: socket.socket, count: int, deadline: float) -> bytearray:
    data = bytearray()
    while len(data) < count:
        link.settimeout(max(deadline - time.monotonic(), 1e-3))
        piece = link.recv(min(count - len(data), 1 << 20))
        if not piece:
            raise ConnectionError("closed")
        data += piece
    return data
