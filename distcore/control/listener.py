"""Connections that only the processes of one job can make.

The listener speaks first, so a caller says nothing to another program that holds the port. Each end then
proves that it has the job's token, by an HMAC of both ends' random challenges. The caller proves it first,
so an unauthenticated peer gets nothing from which to guess the token.
"""

import contextlib
import errno
import hmac
import ipaddress
import json
import logging
import secrets
import selectors
import socket
import time
from typing import Any

import attrs

from distcore.cluster import environment as env
from distcore.cluster import interfaces
from distcore.cluster.address import Address, listen_at, numeric_hosts
from distcore.control.connection import Connection, GarbledError, same_user
from distcore.errors import ClusterError, CommunicationError

logger = logging.getLogger("distcore")

MIN_TOKEN_LENGTH = 16
MAX_UNAUTHENTICATED = 128

_PROTOCOL = "distcore 2"
_MAX_GREETING_BYTES = 4096
_SEND_SECONDS = 1.0
_CONNECT_SECONDS = 5.0


@attrs.frozen
class Endpoint:
    """Where a listener is, and the token that admits a caller there."""

    place: Address | str
    """An address, or the name of a Unix socket that serves one user of one Linux host."""
    purpose: str
    """Tells apart endpoints that have the same token."""
    token: str = attrs.field(default="", repr=False)
    interface: str | None = None
    """The network interface that the user chose for this machine."""

    def sign(self, *words: Any) -> str:
        """Return the HMAC of some JSON values under the token."""
        key = self.token.encode(errors="surrogateescape")
        return hmac.new(key, json.dumps([self.purpose, *words]).encode(), "sha256").hexdigest()

    def verify(self, proof: Any, *words: Any) -> bool:
        """Whether a proof was made by `sign` from the same token and values."""
        return isinstance(proof, str) and proof.isascii() and hmac.compare_digest(proof, self.sign(*words))

    def require_token(self, addresses: list[str]) -> None:
        """Refuse to go on without a token unless these numeric addresses are all loopback."""
        if len(self.token) < MIN_TOKEN_LENGTH and not (
            addresses and all(map(interfaces.is_loopback, addresses))
        ):
            state = f"has only {len(self.token)} characters" if self.token else "is not set"
            raise ClusterError(
                f"The job meets at {self}, beyond loopback, and {env.TOKEN} {state}. Set it to the same "
                f"secret of at least {MIN_TOKEN_LENGTH} characters on every host; `openssl rand -hex 16` "
                "makes one."
            )

    def __str__(self) -> str:
        return str(self.place) if isinstance(self.place, Address) else f"the local socket {self.place}"


class Listener:
    """Accepts and authenticates callers. It never blocks on one, so a silent caller delays no other."""

    def __init__(self, endpoint: Endpoint, sockets: list[socket.socket]) -> None:
        """Take over sockets that listen at the endpoint."""
        self.refused = 0
        """How many callers spoke the protocol and had the wrong token or purpose."""
        self.room = MAX_UNAUTHENTICATED
        """How many callers may be connected but not yet authenticated. One more pushes out the oldest."""
        self._ready: list[selectors.SelectorKey] = []
        self._endpoint = endpoint
        self._unauthenticated: dict[Connection, str] = {}
        self._sockets = sockets
        self._selector = selectors.DefaultSelector()
        for server in self._sockets:
            server.setblocking(False)
            self._selector.register(server, selectors.EVENT_READ)

    def accept(self, deadline: float = 0.0) -> tuple[Connection, Any] | None:
        """Return the next authenticated caller, with its greeting, or None at the deadline."""
        while True:
            if not self._ready:  # Asking again after each caller would take quadratic time in a crowd.
                events = self._selector.select(max(deadline - time.monotonic(), 0.0))
                self._ready = [key for key, _ in reversed(events)]
            while self._ready:
                key = self._ready.pop()
                if isinstance(key.fileobj, socket.socket) and key.data is None:
                    self._challenge(key.fileobj)
                elif key.data in self._unauthenticated and (accepted := self._verify(key.data)):
                    return accepted
            if time.monotonic() >= deadline:
                return None

    def close(self) -> None:
        """Stop listening. Accepted connections stay open."""
        for connection in list(self._unauthenticated):
            self._forget(connection).close()
        self._selector.close()
        for server in self._sockets:
            server.close()

    def _challenge(self, server: socket.socket) -> None:
        try:
            stream, _ = server.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                if not self._unauthenticated:
                    raise CommunicationError(
                        f"There are no file descriptors left for the callers at {self._endpoint}. "
                        "Raise `ulimit -n` above the number of processes."
                    ) from None
                self._drop_oldest()
            return
        if len(self._unauthenticated) >= self.room:
            self._drop_oldest()
        try:
            if stream.family == socket.AF_UNIX and not same_user(stream):
                raise PermissionError
            connection, challenge = Connection(stream), secrets.token_hex(16)
            connection.send([_PROTOCOL, challenge], _SEND_SECONDS)
        except OSError:
            stream.close()
            return
        self._unauthenticated[connection] = challenge
        self._selector.register(stream, selectors.EVENT_READ, connection)

    def _verify(self, connection: Connection) -> tuple[Connection, Any] | None:
        ours = self._unauthenticated[connection]
        try:
            theirs, greeting, proof = connection.receive(limit=_MAX_GREETING_BYTES)
            if self._endpoint.verify(proof, "caller", ours, theirs, greeting):
                connection.send(self._endpoint.sign("listener", ours, theirs), _SEND_SECONDS)
                return self._forget(connection), greeting
            self.refused += 1
            connection.send(None, _SEND_SECONDS)
        except TimeoutError:
            return None
        except (OSError, TypeError, ValueError, RecursionError):
            pass
        self._forget(connection).close()
        return None

    def _drop_oldest(self) -> None:
        self._forget(next(iter(self._unauthenticated))).close()

    def _forget(self, connection: Connection) -> Connection:
        del self._unauthenticated[connection]
        self._selector.unregister(connection.socket)
        return connection


def connect(endpoint: Endpoint, greeting: Any, deadline: float) -> Connection:
    """Call until the listener accepts this process. At the deadline, raise the last attempt's `OSError`."""
    pause = 0.01
    while True:
        try:
            with contextlib.ExitStack() as cleanup:
                connection = Connection(cleanup.enter_context(_open_socket(endpoint, deadline)))
                _authenticate(endpoint, connection, greeting, deadline)
                cleanup.pop_all()
                return connection
        except OSError:
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(pause * 1.1, 1.0)


def _authenticate(endpoint: Endpoint, connection: Connection, greeting: Any, deadline: float) -> None:
    try:
        opening = connection.receive(deadline, _MAX_GREETING_BYTES)
    except TimeoutError:
        raise TimeoutError("something listens there, but does not greet as distcore does") from None
    except GarbledError:
        opening = None
    if not (isinstance(opening, list) and len(opening) == 2 and opening[0] == _PROTOCOL):
        raise CommunicationError(
            f"Another program, or another version of distcore, listens at {endpoint}. Choose a free port, "
            "and install the same version on every host."
        )
    theirs, ours = str(opening[1]), secrets.token_hex(16)
    connection.send([ours, greeting, endpoint.sign("caller", theirs, ours, greeting)], _SEND_SECONDS)
    proof = connection.receive(max(deadline, time.monotonic() + _SEND_SECONDS), _MAX_GREETING_BYTES)
    if not endpoint.verify(proof, "listener", theirs, ours):
        raise CommunicationError(
            f"The coordinator at {endpoint} belongs to another job, or has another token. Give each job its "
            f"own port, and the same {env.TOKEN} on every host."
        )


def _open_socket(endpoint: Endpoint, deadline: float) -> socket.socket:
    if isinstance(endpoint.place, str):
        return _open_unix_socket(endpoint.place)
    failure = OSError()
    for host in _resolve(endpoint, endpoint.place):
        seconds = min(max(deadline - time.monotonic(), 0.1), _CONNECT_SECONDS)
        try:
            stream = socket.create_connection((host, endpoint.place.port), seconds)
        except OSError as error:
            failure = error
            continue
        # Dialling a closed local port can, rarely, connect a socket to itself.
        if stream.getsockname() != stream.getpeername():
            return stream
        stream.close()
    raise failure


def _open_unix_socket(name: str) -> socket.socket:
    with contextlib.ExitStack() as cleanup:
        stream = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        stream.settimeout(_CONNECT_SECONDS)
        stream.connect(f"\0{name}")
        if not same_user(stream):
            raise PermissionError("another user listens there")
        cleanup.pop_all()
        return stream


def _resolve(endpoint: Endpoint, address: Address) -> list[str]:
    try:
        hosts = numeric_hosts(address.host)
    except socket.gaierror:
        endpoint.require_token([])  # Report a missing token now, and not after waiting for the name.
        raise
    if any(ipaddress.ip_address(host).is_unspecified for host in hosts):
        raise ClusterError(f"{address} stands for every address of a machine. Give the one that others call.")
    endpoint.require_token(hosts)
    return hosts


def listen(endpoint: Endpoint, deadline: float) -> Listener:
    """Raise `OSError` if the place is taken or elsewhere. A name has until `deadline` to resolve."""
    if isinstance(endpoint.place, str):
        server = socket.create_server(f"\0{endpoint.place}", family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        return Listener(endpoint, [server])
    while True:
        try:
            hosts = list(filter(interfaces.is_own, _resolve(endpoint, endpoint.place)))
            break
        except socket.gaierror:  # Kubernetes publishes a pod's name only after the pod has started.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
    # The others may know this machine by a translated address, or by a name that here means loopback.
    hidden = endpoint.place.host not in ("localhost", *hosts) and all(map(interfaces.is_loopback, hosts))
    if endpoint.interface and hidden:
        hosts = list(dict.fromkeys([*hosts, *interfaces.addresses_of(endpoint.interface)]))
        endpoint.require_token(hosts)
    elif not hosts:
        raise OSError(errno.EADDRNOTAVAIL, "it is not an address of this machine")
    elif hidden:
        logger.warning(
            "On this machine %s means %s, which other hosts cannot reach. If the job has any, give a numeric "
            "address, or name an interface in %s.",
            endpoint.place.host,
            hosts[0],
            env.INTERFACE,
        )
    with contextlib.ExitStack() as cleanup:
        servers = [cleanup.enter_context(listen_at(Address(host, endpoint.place.port))) for host in hosts]
        cleanup.pop_all()
    return Listener(endpoint, servers)
