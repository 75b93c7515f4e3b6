"""One writer at a time in a folder, on storage that may have no locks.

A writer creates a claim, an empty file whose name says who it is, and then lists the folder. Of two that do
so at once, at least one sees the other. The holder keeps rewriting a second file, its heartbeat. A rival
removes the claim of a writer that has died or whose heartbeat has stopped. No claim is ever written again, so
a holder that was only paused finds out when it next confirms its lease. Empty files fit on a full disk.
"""

import contextlib
import hashlib
import os
import random
import re
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import NamedTuple, Self

from distcore.checkpoint.store.folder import STAGED, ConflictError, Folder
from distcore.errors import CheckpointError

LEASE_PREFIX = ".distcore-writer"

_SECONDS = range(2, 31)
"""How long a lease lasts without a heartbeat: half the job's timeout, for which its other ranks wait."""
_HEARTBEATS_PER_LEASE = 6
_CLOCK_STEP = 1.0
"""Object stores give times in whole seconds."""
_ATTEMPTS = 8
_FILE = re.compile(
    rf"({re.escape(LEASE_PREFIX)}\.([\w-]{{1,40}})\.([0-9]{{1,10}})\.([0-9]{{1,20}})\.([0-9a-f]{{16}})"
    rf"\.([0-9]{{1,2}})\.[0-9a-f]{{16}})\.(claim|heartbeat)(?:{re.escape(STAGED)})?"
)
"""The host, process, start time and place of a writer, the lease's seconds, and a random number."""

_held: set[str] = set()
"""The leases that this process holds or is taking."""


class _Rival(NamedTuple):
    """Another writer, as its files describe it."""

    stem: str
    host: str
    process: int
    started: str
    place: str
    seconds: int
    files: list[str]
    modified: float


class Lease:
    """The right to write in a folder, and to remove what earlier writers left. Making one takes it."""

    def __init__(self, folder: Folder, timeout: float) -> None:
        self.folder = folder
        self._process, self._place = os.getpid(), _place(folder)
        self._seconds = int(max(min(timeout / 2, _SECONDS[-1]), _SECONDS[0]))
        host = re.sub(r"[^A-Za-z0-9-]", "_", socket.gethostname().partition(".")[0])[:40] or "_"
        fields = (host, self._process, _start_time(self._process) or 0, self._place, self._seconds)
        self._stem = ".".join([LEASE_PREFIX, *map(str, fields), secrets.token_hex(8)])
        self._claim, self._heartbeat = f"{self._stem}.claim", f"{self._stem}.heartbeat"
        self._released, self._beating, self._has_beaten = threading.Event(), threading.RLock(), False
        _held.add(self._stem)
        try:
            self._acquire()
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._beat, name="distcore-lease", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def is_held(self) -> bool:
        """Whether no other writer has taken over so far."""
        return not self._released.is_set() and self.folder.stat(self._claim) is not None

    def confirm(self) -> None:
        """Raise unless the lease is held. List what is to be removed first, so that none of it is newer."""
        if not self.is_held():
            raise ConflictError(
                f"This job is no longer the writer of {self.folder.locate()}: another took over while it was "
                f"paused or cut off for more than {self._seconds} s, or {LEASE_PREFIX}.* was removed."
            )

    def release(self) -> None:
        """Let the next writer in. If the storage does not answer, the lease runs out by itself."""
        if os.getpid() != self._process or self._released.is_set():
            return
        self._released.set()
        with self._beating, contextlib.suppress(CheckpointError):
            try:
                self.folder.delete_all([self._claim, *[self._heartbeat] * self._has_beaten])
            finally:
                _held.discard(self._stem)

    def _acquire(self) -> None:
        for attempt in range(_ATTEMPTS):
            self.folder.put(self._claim, [], durable=False)
            if not self._rivals():
                return
            # The new file tells the time by the storage's clock, so the hosts' clocks need not agree.
            own, start = self.folder.stat(self._claim), time.monotonic()
            self.folder.delete(self._claim)
            self._outwait(own.modified - start if own else None)
            # The program's own generator must not be drawn from.
            time.sleep(random.SystemRandom().uniform(0, 0.002 * 3**attempt))
        raise ConflictError(
            f"Other jobs keep writing to {self.folder.locate()}. Give each its own directory."
        )

    def _outwait(self, clock_offset: float | None) -> None:
        """Return when every rival has left or been found dead, or raise at a sign of life."""
        first_seen: dict[str, tuple[float, float]] = {}
        while rivals := self._rivals():
            now = time.monotonic()
            for rival in rivals:
                since, modified = first_seen.setdefault(rival.stem, (now, rival.modified))
                age = 0.0 if clock_offset is None else now + clock_offset - rival.modified - _CLOCK_STEP
                if rival.modified == modified and max(age, now - since) > rival.seconds:
                    self.folder.delete_all(rival.files)
                elif rival.modified != modified or rival.place == self._place:
                    raise self._refusal(rival)
                else:
                    time.sleep(rival.seconds / _HEARTBEATS_PER_LEASE / 5)

    def _rivals(self) -> list[_Rival]:
        """Return the other writers, after removing the files of those that have certainly ended."""
        groups: dict[str, list[re.Match[str]]] = {}
        for match in filter(None, map(_FILE.fullmatch, self.folder.names())):
            if match[1] != self._stem:
                groups.setdefault(match[1], []).append(match)
        rivals = []
        for stem, matches in groups.items():
            _, host, process, started, place, seconds, _ = matches[0].groups()
            files = [match[0] for match in matches]
            rival = _Rival(stem, host, int(process), started, place, int(seconds), files, 0.0)
            if self._has_ended(rival) or not any(match[7] == "claim" for match in matches):
                self.folder.delete_all(files)
            elif times := [found.modified for found in self.folder.stats(files) if found]:
                rivals.append(rival._replace(modified=max(times)))
            elif any(name.endswith(STAGED) for name in files):  # Its claim was renamed since the listing.
                return self._rivals()
        return rivals

    def _has_ended(self, rival: _Rival) -> bool:
        if rival.place != self._place:
            return False
        if rival.process == self._process:
            return rival.stem not in _held
        return _start_time(rival.process) != rival.started

    def _refusal(self, rival: _Rival) -> ConflictError:
        if rival.stem in _held:
            return ConflictError(
                f"Another manager or save of this program is writing to {self.folder.locate()}. Close or "
                "wait for it first, or give each its own directory."
            )
        return ConflictError(
            f"Another job is writing to {self.folder.locate()}: process {rival.process} on {rival.host}. "
            "Give each job its own directory, or start this one when the other has ended."
        )

    def _beat(self) -> None:
        while not self._released.wait(self._seconds / _HEARTBEATS_PER_LEASE):
            with self._beating, contextlib.suppress(CheckpointError):
                if self.is_held():
                    self._has_beaten = True
                    self.folder.put(self._heartbeat, [], durable=False)


def _place(folder: Folder) -> str:
    """Return what writers have in common if they can see each other's processes, and mean the same folder.

    A copy of a folder has the claim of the original's writer, which must not count as alive there.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = os.readlink("/proc/self/ns/pid")
        sees_itself = os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        sees_itself = False
    if not sees_itself:
        return secrets.token_hex(8)
    where = folder.locate() if folder.remote else os.path.realpath(folder.locate())
    text = ascii((boot, namespace, socket.gethostname(), os.getuid(), where))
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _start_time(process: int) -> str | None:
    """Return what sets a running process apart from others that had its number, or None if it has ended."""
    try:
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return None if fields[0] in "ZX" else fields[19]
