"""Merging several byte streams into one in which every line says where it came from."""

import attrs

MAX_HELD_BYTES = 1 << 20
"""An unfinished line is held back up to this size, and then passed on in pieces."""


def escape_controls(text: str) -> str:
    """Return text that cannot control a terminal or start another line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@attrs.define(eq=False)
class OutputStream:
    """The standard output or error of one process."""

    prefix: bytes
    held: bytearray = attrs.Factory(bytearray)
    unfinished: bool = False
    """Whether some of its current line has been passed on already."""


class LineMerger:
    """Merges streams into labelled lines. No line holds text from two streams."""

    def __init__(self) -> None:
        self._owner: OutputStream | None = None  # Whose text is on the current line.
        self._at_margin = True

    def feed(self, source: OutputStream, data: bytes) -> bytes:
        """Take some bytes, and return the lines that they complete. A carriage return completes one too."""
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        source.held += data[:end]
        merged = self.release(source) if end else b""
        source.held += data[end:]
        return merged + self.release(source) if len(source.held) > MAX_HELD_BYTES else merged

    def release(self, source: OutputStream) -> bytes:
        """Return all that is held for a source, finished or not."""
        merged = b"".join(
            self._place(source, piece) for piece in bytes(source.held).splitlines(keepends=True)
        )
        source.held.clear()
        return merged

    def end_line(self) -> bytes:
        """Return a newline if the current line has text on it, and otherwise nothing."""
        ending = b"" if self._owner is None else b"\n"
        self._owner, self._at_margin = None, True
        return ending

    def _place(self, source: OutputStream, piece: bytes) -> bytes:
        if piece == b"\r" or (source.unfinished and piece in (b"\n", b"\r\n")):
            # A lone line ending belongs to this source's earlier text, which may already have been ended.
            if self._owner is not source:
                source.unfinished = False
                return b""
            lead = b""
        else:
            lead = b"" if self._owner is source else self.end_line()
            lead += source.prefix if self._at_margin else b""
        source.unfinished = not piece.endswith(b"\n")
        self._owner = source if source.unfinished else None
        self._at_margin = piece.endswith((b"\n", b"\r"))
        return lead + piece
