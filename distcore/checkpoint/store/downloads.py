"""Reading a file in an object store with few and large requests, several at a time."""

from collections.abc import Callable, Iterable, Iterator

from distcore.checkpoint.store.folder import PART_BYTES, TRANSFERS, Folder, in_parallel
from distcore.checkpoint.store.problems import DamagedError

Range = tuple[int, int]

_GAP_BYTES = 128 << 10
"""Downloading a gap of this size costs less than another request."""
_READ_AHEAD_BYTES = 1 << 20


class Download:
    """The verified bytes of one remote file. Ranges are widened to whole blocks."""

    def __init__(
        self, folder: Folder, name: str, size: int, block: int, verify: Callable[[int, memoryview], None]
    ) -> None:
        self._folder, self._name, self._size, self._block, self._verify = folder, name, size, block, verify
        self._cache = folder.cache
        self._offset = self._cache.reserve(size)
        self._cached: set[int] = set()

    def is_cached(self, start: int, stop: int) -> bool:
        """Whether a range can be read without a request."""
        return self._cached.issuperset(self._blocks(start, stop))

    def get(self, start: int, stop: int, *, keep: bool = False) -> memoryview:
        """Request a range, and perhaps keep a copy."""
        low, high = start - start % self._block, min(stop + -stop % self._block, self._size)
        data = self._folder.read_range(self._name, low, high - low)
        self._verify(low, data)
        if keep and self._cache.write(self._offset + low, data):
            self._cached.update(self._blocks(low, high))
        return data[start - low : stop - low]

    def read(self, start: int, stop: int, scratch: memoryview) -> memoryview:
        """Return a range, which may be in `scratch`. A short one brings its neighbours into the cache."""
        wanted = scratch[: stop - start]
        if self.is_cached(start, stop) and self._cache.read_into(self._offset + start, wanted):
            return wanted
        if stop - start > _GAP_BYTES or self._cache.is_full:
            return self.get(start, stop)
        low, high = start - start % _READ_AHEAD_BYTES, min(stop + -stop % _READ_AHEAD_BYTES, self._size)
        try:
            return self.get(low, high, keep=True)[start - low : stop - low]
        except DamagedError:  # The damage may be in a neighbour.
            return self.get(start, stop)

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        """Yield a long range in pieces."""
        step = PART_BYTES // 2
        for first in range(start, stop, step * TRANSFERS):
            starts = range(first, min(first + step * TRANSFERS, stop), step)
            yield from in_parallel(lambda low: self.get(low, min(low + step, stop)), starts, TRANSFERS)

    def _blocks(self, start: int, stop: int) -> range:
        return range(start // self._block, -(-stop // self._block))


def merged(ranges: Iterable[Range], limit: int = PART_BYTES, gap: int = _GAP_BYTES) -> list[Range]:
    """Join ranges that overlap or nearly touch, up to a length.

    Each of them lies whole in the last result that starts no later than it does.
    """
    found: list[Range] = []
    for start, stop in sorted(ranges):
        if found and start - found[-1][1] <= gap and stop - found[-1][0] <= limit:
            found[-1] = (found[-1][0], max(found[-1][1], stop))
        else:
            found.append((start, stop))
    return found
