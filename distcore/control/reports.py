"""How a rank that ends badly tells its launcher whether its failure is the root cause or a secondary one.

The order of exits cannot tell: a rank's peers notice its failure while it is still shutting down.
"""

import contextlib
import json
import os
import secrets
import socket
import struct
import sys
import tempfile
from collections.abc import Iterable

import attrs
from attrs.validators import deep_iterable, instance_of

from distcore.cluster import environment as env

_MAX_MESSAGE = 4000
_MAX_TRACEBACK = 12000
_MAX_CULPRITS = 1000
_MAX_BYTES = 1 << 17
_SEND_SECONDS = 1.0
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def _ranks(ranks: Iterable[int]) -> tuple[int, ...]:
    return tuple(ranks)


@attrs.frozen
class FailureReport:
    """How one rank has failed."""

    rank: int = attrs.field(validator=instance_of(int))
    pid: int = attrs.field(validator=instance_of(int))
    secondary: bool = attrs.field(validator=instance_of(bool))
    """Whether the failure is secondary: it failed only because other ranks were late or gone."""
    culprits: tuple[int, ...] = attrs.field(converter=_ranks, validator=deep_iterable(instance_of(int)))
    """Those ranks. There are none in a deadlock."""
    message: str = attrs.field(validator=instance_of(str))
    traceback: str = attrs.field(default="", validator=instance_of(str))
    withdrawn: bool = attrs.field(default=False, validator=instance_of(bool))
    """Whether the rank has gone on after all, so that what it reported explains nothing."""

    def send(self) -> None:
        """Give this to the launcher, if there is one that listens."""
        if not (address := os.environ.get(env.REPORTS)):
            return
        texts = self.message[:_MAX_MESSAGE], self.traceback[-_MAX_TRACEBACK:]
        fields = [self.rank, self.pid, self.secondary, self.culprits[:_MAX_CULPRITS], *texts, self.withdrawn]
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(_SEND_SECONDS)
            sender.connect(_spell(address))
            sender.send(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))


class Inbox:
    """The launcher's end. Its ranks need `address` in ``DISTCORE_REPORTS``."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as resources:
            self._socket = resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            if sys.platform == "linux":
                self.address = f"@distcore-reports-{secrets.token_hex(8)}"
                # An abstract socket leaves no file, but has no permissions either.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            else:
                self.address = os.path.join(resources.enter_context(tempfile.TemporaryDirectory()), "reports")
            self._socket.bind(_spell(self.address))
            self._socket.setblocking(False)
            self._resources = resources.pop_all()

    def fileno(self) -> int:
        """Return the descriptor that is readable when `read` has something."""
        return self._socket.fileno()

    def read(self) -> list[FailureReport]:
        """Return the reports that have come since the last call, in the order in which they were sent."""
        reports: list[FailureReport] = []
        while True:
            try:
                data, senders, *_ = self._socket.recvmsg(_MAX_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
            except BlockingIOError:
                return reports
            if all(_CREDENTIALS.unpack(sender)[1] == os.getuid() for *_, sender in senders):
                with contextlib.suppress(TypeError, ValueError, RecursionError):
                    reports.append(FailureReport(*json.loads(data)))

    def close(self) -> None:
        """Stop listening."""
        self._resources.close()


def _spell(address: str) -> str:
    return f"\0{address[1:]}" if address.startswith("@") else address
