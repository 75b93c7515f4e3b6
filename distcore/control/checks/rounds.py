"""The round in which a group compares digests, through shared memory or over sockets."""

import json
import time
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from distcore.control.messenger import Messenger
from distcore.errors import CommunicationError

CROSSED = "Ranks disagree"
"""In the error of a round that received another group's message. The C kernel uses the same words."""

_RADIX = 4
_TERMS = 2**64


class MemoryRounds:
    """For processes that share memory. The methods are those of `SocketRounds`."""

    def __init__(self, channel: Any, size: int) -> None:
        """`channel` is the shared-memory kernel's."""
        self.agree = channel.agree
        self._channel = channel
        self._size = size

    def cancel(self, digest: int, name: str, term: int) -> bool:
        return self.agree(digest, name, 0) and not self._stacked(np.array(term % _TERMS, np.uint64)).sum()

    def gather(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        longest = int(self._stacked(np.array(len(text), np.int64)).max())
        rows = self._stacked(np.frombuffer(text.ljust(longest), np.uint8))
        return [json.loads(row.tobytes()) for row in rows]

    def _stacked(self, mine: np.ndarray) -> np.ndarray:
        everyone = np.empty((self._size, *mine.shape), mine.dtype)
        self._channel.all_gather(mine, everyone)
        return everyone


class SocketRounds:
    """For any processes, by dissemination (Hensgen, Finkel and Manber, 1988).

    In each step a member sends three others all that it has received, so n members take log4(n) steps.
    """

    def __init__(self, messenger: Messenger, ranks: Sequence[int], lane: int) -> None:
        self._messenger = messenger
        self._rank = messenger.rank
        self._ranks = ranks
        self._lane = lane
        self._group = xxhash.xxh32_intdigest(repr(list(ranks)).encode())
        self._steps: list[list[tuple[int, int]]] = []
        size, me, stride = len(ranks), ranks.index(self._rank), 1
        while stride < size:
            shifts = range(stride, min(stride * _RADIX, size), stride)
            self._steps.append([(ranks[(me + shift) % size], ranks[me - shift]) for shift in shifts])
            stride *= _RADIX

    def agree(self, digest: int, name: str, nbytes: int, /) -> bool:
        """Return whether every member gave this digest. The rest describes the call in errors."""
        return (
            self._spread(digest, lambda heard, _: digest if heard == [digest] * len(heard) else None)
            is not None
        )

    def cancel(self, digest: int, name: str, term: int) -> bool:
        """Return whether every member gave this digest, and their terms add up to 0 in 64 bits.

        A last step may bring some members twice. So beside the sum over a whole stride of members goes that
        over the remainder, ``size % stride`` of them (Bruck and Ho, 1993).
        """

        def merge(heard: list[Any], stride: int) -> list[int] | None:
            if not all(isinstance(each, list) and each[0] == digest for each in heard):
                return None
            _, sums, remainders = zip(*heard, [0, 0, 0], strict=True)
            whole = size // stride if stride * _RADIX >= size else size // stride % _RADIX
            return [digest, sum(sums) % _TERMS, (sum(sums[:whole]) + remainders[whole]) % _TERMS]

        size = len(self._ranks)
        result = self._spread([digest, term, 0], merge)
        return result is not None and not result[2]

    def gather(self, value: Any) -> list[Any]:
        """Return every member's JSON value, in order."""
        heard = self._spread({str(self._rank): value}, lambda heard, _: dict(ChainMap(*heard)))
        return [heard[str(rank)] for rank in self._ranks]

    def _spread(self, heard: Any, merge: Callable[[list[Any], int], Any]) -> Any:
        """`merge` gets what this member and those before it have heard, and how far apart they are."""
        messenger, lane, start = self._messenger, self._lane, time.monotonic()
        for number, step in enumerate(self._steps):
            for target, _ in step:
                messenger.send(target, lane, [self._group, heard], start)
            received = [heard]
            for _, source in step:
                group, theirs = messenger.receive(source, lane, start)
                if group != self._group:
                    raise CommunicationError(
                        f"{CROSSED}: rank {self._rank} and rank {source} made calls among different ranks. "
                        "Every member of a group must make the same calls in the same order."
                    )
                received.append(theirs)
            heard = merge(received, _RADIX**number)
        return heard


Rounds = MemoryRounds | SocketRounds
"""The exchanges among the members of one group on one lane."""
