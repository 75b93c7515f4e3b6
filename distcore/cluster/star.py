"""Numbered processes that each hold a link to number 0, and exchange small JSON values through it."""

import contextlib
import errno
import json
import secrets
import socket
import time
from typing import Any

from distcore.cluster import environment as env
from distcore.cluster import interfaces
from distcore.cluster.address import LOOPBACK, Address
from distcore.cluster.gate import Gate, Meeting, dial
from distcore.cluster.wire import Link
from distcore.errors import ClusterError, CommunicationError, CommunicationTimeoutError

# Number 0 knows who is missing, so the others wait a little longer, for its verdict.
_VERDICT_SECONDS = 2.0


class Star:
    """The members may start in any order. Whatever goes wrong, all who have joined get the same error."""

    noun = "rank"
    """What errors call a member."""
    duty = "starts and calls dc.init"
    """What errors say that a missing member has to do."""

    def __init__(self, meeting: Meeting, number: int, size: int, timeout: float) -> None:
        self.number = number
        self.size = size
        self._meeting = meeting
        self._timeout = timeout
        self._title = self.noun.capitalize()
        self._links: dict[int, Link] = {}
        self._gate: Gate | None = None
        self.host = LOOPBACK
        """An address of this machine that the other members can reach."""
        if size == 1:
            return
        try:
            if meeting.interface:  # A misspelt one is refused before any waiting.
                interfaces.addresses_of(meeting.interface)
            (self._join if number else self._admit)(time.monotonic() + timeout)
            if isinstance(meeting.place, Address):
                routes = [link.socket.getsockname()[0] for link in self._links.values()]
                self.host = interfaces.choose(meeting.interface, min(routes, key=interfaces.is_loopback))
        except BaseException:
            self.close()
            raise

    def exchange(self, value: Any) -> list[Any]:
        """Return every member's value, in order. All members call this, in the same order."""
        if self.size > 1 and not self._links:
            raise CommunicationError("This job's connections are closed. Start a new job.")
        if self.number:
            self._tell(value)  # If it fails, the verdict says more than a broken pipe.
            return list(self._verdict())
        deadline = time.monotonic() + self._timeout
        values = [value]
        for number in range(1, self.size):
            try:
                values.append(self._links[number].receive(deadline))
            except TimeoutError:
                raise self._abort(self._silent(number), late=True) from None
            except OSError:
                raise self._abort(self._gone(number)) from None
        self._tell({"values": values})
        return list(json.loads(json.dumps(values)))

    def agree(self, setting: str, value: Any) -> None:
        """Raise on every member unless all have the same value."""
        values = self.exchange(value)
        for number, other in enumerate(values):
            if other != values[0]:
                raise ClusterError(
                    f"The {setting} is {values[0]!r} on {self.noun} 0 and {other!r} on {self.noun} {number}. "
                    "Make them agree."
                )

    def new_token(self) -> str:
        """Return a new secret that all members share, and that was never sent. All call this."""
        return self._meeting.sign("token", self.exchange(secrets.token_hex(32))[0])

    def interrupt(self) -> None:
        """Make a running `exchange` raise, and all later ones. Any thread may call this."""
        for link in list(self._links.values()):
            with contextlib.suppress(OSError):
                link.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Drop the connections."""
        self._stop_listening()
        while self._links:
            self._links.popitem()[1].close()

    def _all_joined(self) -> None:
        """Free the port before any member goes on, since it may come straight back for another meeting."""
        self._stop_listening()

    def _stop_listening(self) -> None:
        if self._gate is not None:
            self._gate.close()
            self._gate = None

    def _admit(self, deadline: float) -> None:
        try:
            gate = self._gate = Gate(self._meeting, deadline)
        except OSError as error:
            remedy = (
                f"Choose a free port, and check that only one process is {self.noun} 0."
                if error.errno == errno.EADDRINUSE
                else f"Give an address of {self.noun} 0's machine and a free port. If the address is "
                f"translated on its way there, name the receiving interface in {env.INTERFACE}."
            )
            raise ClusterError(
                f"{self._title} 0 cannot listen on {self._meeting}: {error}. {remedy}"
            ) from None
        while len(self._links) < self.size - 1:
            if (caller := gate.admit(deadline)) is None:
                raise self._abort(self._absences(gate), late=True)
            link, (number, size) = caller
            self._forget_if_gone(number)
            if objection := self._objection(number, size):
                self._links[-1] = link
                raise self._abort(objection)
            self._links[number] = link
        self._all_joined()
        self._tell({"values": []})

    def _forget_if_gone(self, number: int) -> None:
        """Make room for a member that was stopped and started again while the others were awaited."""
        try:
            self._links[number].receive()
        except (KeyError, TimeoutError):
            pass
        except OSError:
            self._links.pop(number).close()

    def _objection(self, number: int, size: int) -> str | None:
        if size != self.size:
            return (
                f"{self._title} {number} expects {size} {self.noun}s and {self.noun} 0 expects {self.size}. "
                "Make them agree."
            )
        if number in self._links or number not in range(1, size):
            return f"Two processes claim to be {self.noun} {number}. Give each its own."
        return None

    def _absences(self, gate: Gate) -> str:
        missing = [str(number) for number in range(1, self.size) if number not in self._links]
        more = f" and {len(missing) - 20} more" if len(missing) > 20 else ""
        text = (
            f"{self._title} {', '.join(missing[:20])}{more} did not join the job at {self._meeting} within "
            f"{self._timeout:g} s. Check that every {self.noun} {self.duty}."
        )
        if gate.refused:
            text += f" Callers turned away for another job or another {env.TOKEN}: {gate.refused}."
        return text

    def _join(self, deadline: float) -> None:
        try:
            self._links[0] = dial(self._meeting, [self.number, self.size], deadline)
        except OSError as error:
            raise CommunicationTimeoutError(
                f"{self._title} 0 did not answer at {self._meeting} within {self._timeout:g} s ({error}). "
                f"Check that it {self.duty}."
            ) from None
        self._verdict()

    def _verdict(self) -> Any:
        try:
            reply = self._links[0].receive(time.monotonic() + self._timeout + _VERDICT_SECONDS)
        except TimeoutError:
            reply = {"error": self._silent(0), "late": True}
        except OSError:
            reply = {"error": self._gone(0)}
        if "error" in reply:
            self.close()
            raise _failure(reply["error"], reply.get("late", False))
        return reply["values"]

    def _tell(self, message: Any) -> None:
        for link in self._links.values():
            with contextlib.suppress(OSError):  # The next read names a member that has gone.
                link.send(message, self._timeout)

    def _abort(self, message: str, *, late: bool = False) -> CommunicationError:
        self._tell({"error": message, "late": late})
        self.close()
        return _failure(message, late)

    def _silent(self, number: int) -> str:
        return f"{self._title} {number} did not answer within {self._timeout:g} s."

    def _gone(self, number: int) -> str:
        return f"{self._title} {number} has left the job. See its output for the cause."


def _failure(message: str, late: bool) -> CommunicationError:
    return CommunicationTimeoutError(message) if late else CommunicationError(message)
