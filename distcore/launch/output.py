"""Copying the workers' output to the launcher's."""

import fcntl
import io
import os
import select
import selectors
import struct
import termios
import threading
import time
from collections.abc import Mapping
from typing import BinaryIO

from distcore.launch.lines import LineMerger, OutputStream

_CHUNK_BYTES = 1 << 16
_TAIL_BYTES = 1 << 16
_TICK_SECONDS = 0.1


def _same_destination(first: BinaryIO, second: BinaryIO) -> bool:
    try:
        return first is second or os.path.sameopenfile(first.fileno(), second.fileno())
    except (OSError, ValueError):
        return False


def _bytes_waiting(pipe: int) -> int:
    return struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0]


class Relay(threading.Thread):
    """Copies pipes to one destination. It is a thread so that a slow reader holds up nothing else."""

    def __init__(self, sink: BinaryIO, *pipes: Mapping[str, int]) -> None:
        super().__init__(name="distcore-output", daemon=True)
        self.error: Exception | None = None
        """Why the destination takes no more output. From then on, output is read and dropped."""
        self._sink = sink
        self._merger = LineMerger()
        self._sources: dict[int, OutputStream] = {}
        # To a person, seeing a prompt or a progress bar matters more than keeping a slow line whole.
        self._watched: set[int] = set()
        for by_label in pipes:
            for index, (label, pipe) in enumerate(by_label.items()):
                self._sources[pipe] = OutputStream(f"[{label}] ".encode())
                if len(by_label) == 1 or sink.isatty() or (index == 0 and os.isatty(0)):
                    self._watched.add(pipe)
        self._labels = {pipe: label for label, pipe in pipes[-1].items()} if pipes else {}
        self._tails = dict.fromkeys(self._labels.values(), b"")
        self._closing_line = b""
        self._abandoned = False
        self._ending = threading.Event()

    def tails(self) -> dict[str, bytes]:
        """Return, by label, the end of what has come through the last set of pipes."""
        return self._tails.copy()

    def finish(self, closing_line: bytes) -> None:
        """Have the thread copy what is left in the pipes, add a last line and end."""
        self._closing_line = closing_line
        self._ending.set()

    def abandon(self) -> None:
        """Have the thread end without writing any more."""
        self._abandoned = True
        self._ending.set()

    def run(self) -> None:
        try:
            self._copy_until_finished()
            self._ending.wait()
            for pipe, source in self._sources.items():
                # Do not wait for the end of the file: a process outside the job may hold the pipe open.
                left = self._read(pipe, _bytes_waiting(pipe))
                self._write(self._merger.feed(source, left) + self._merger.release(source))
            self._write(self._merger.end_line() + self._closing_line)
        finally:
            for pipe in self._sources:
                os.close(pipe)

    def _copy_until_finished(self) -> None:
        show_at: dict[int, float] = {}
        with selectors.PollSelector() as selector:
            for pipe in self._sources:
                selector.register(pipe, selectors.EVENT_READ)
            while selector.get_map() and not self._ending.is_set():
                polled_at = time.monotonic()
                for key, _ in selector.select(_TICK_SECONDS):
                    source, data = self._sources[key.fd], self._read(key.fd, _CHUNK_BYTES)
                    if not data:
                        selector.unregister(key.fd)
                    merged = self._merger.feed(source, data) if data else self._merger.release(source)
                    self._write(merged)
                    if merged or not source.held:
                        show_at.pop(key.fd, None)
                    if source.held and key.fd in self._watched:
                        show_at.setdefault(key.fd, time.monotonic() + _TICK_SECONDS)
                for pipe in [pipe for pipe, due in show_at.items() if due <= polled_at]:
                    del show_at[pipe]
                    self._write(self._merger.release(self._sources[pipe]))

    def _read(self, pipe: int, count: int) -> bytes:
        data = os.read(pipe, count)
        if (label := self._labels.get(pipe)) is not None:
            self._tails[label] = (self._tails[label] + data)[-_TAIL_BYTES:]
        return data

    def _write(self, data: bytes) -> None:
        done = 0
        try:
            while done < len(data) and self.error is None and not self._abandoned:
                written = self._sink.write(data[done : done + _CHUNK_BYTES])
                if written is None and isinstance(self._sink, io.RawIOBase):  # It is non-blocking, and full.
                    select.select([], [self._sink], [], _TICK_SECONDS)
                    continue
                self._sink.flush()
                done += written or _CHUNK_BYTES
        except Exception as error:  # The launcher's own thread ends the job and reports it.
            self.error = error


def start_relays(
    stdout: BinaryIO, stdout_pipes: Mapping[str, int], stderr: BinaryIO, stderr_pipes: Mapping[str, int]
) -> list[Relay]:
    """Start one relay for each distinct destination. The last one carries standard error."""
    if _same_destination(stdout, stderr):
        relays = [Relay(stdout, stdout_pipes, stderr_pipes)]
    else:
        relays = [Relay(stdout, stdout_pipes), Relay(stderr, stderr_pipes)]
    for relay in relays:
        relay.start()
    return relays
