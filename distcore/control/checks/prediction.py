"""Predicting the next item of a sequence that repeats, such as the collectives of a training step."""

_ENTRY = 8
_KEPT = _ENTRY << 15
_LONGEST_MATCH = _ENTRY << 12


class Predictor:
    """Expects what followed last time, after the longest run of digests that matches the latest ones.

    It depends only on the digests, so ranks that have recorded the same ones expect the same.
    """

    def __init__(self) -> None:
        self.expected: int | None = None
        self._history = bytearray()
        self._place = 0
        """Where the history has the expected digest."""

    def record(self, digest: int) -> None:
        """Add a 64-bit digest to the sequence."""
        history = self._history
        history += digest.to_bytes(_ENTRY)
        self._place = (digest != self.expected and self._after_longest_match()) or self._place + _ENTRY
        if len(history) > 2 * _KEPT:
            del history[:_KEPT]
            self._place = self._after_longest_match()
        entry = history[self._place : self._place + _ENTRY]
        self.expected = int.from_bytes(entry) if entry else None

    def _after_longest_match(self) -> int:
        """Return where the latest of the longest matches ends, or 0 if the last digest is new."""
        history, length, end = self._history, _ENTRY, 0
        while length <= _LONGEST_MATCH:
            if (start := history.rfind(history[-length:], 0, end or len(history) - _ENTRY)) < 0:
                break
            end, length = start + length, 2 * length
        return end
