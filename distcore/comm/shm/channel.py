"""The collectives that the compiled kernel offers to one group of ranks."""

from collections.abc import Sequence
from typing import Protocol

from numpy.typing import NDArray


class Channel(Protocol):
    """A group's collectives on one lane. Arrays are C-contiguous, and `dtype` is a NumPy name.

    An output may be its own input, and must overlap no other array of the call.
    """

    def all_reduce(
        self, inputs: Sequence[NDArray], outputs: Sequence[NDArray], dtype: str, op: str, /
    ) -> None:
        """Reduce the arrays, as one stream, by "sum", "mean", "min" or "max" in member order."""

    def broadcast(self, inputs: Sequence[NDArray], outputs: Sequence[NDArray], root: int, /) -> None:
        """Copy the bytes of the inputs of member `root` to every member's outputs."""

    def all_gather(self, input: NDArray, output: NDArray, /) -> None:
        """Fill the output with every member's input, in member order."""

    def reduce_scatter(self, input: NDArray, output: NDArray, dtype: str, op: str, /) -> None:
        """Give member m the reduction of piece m of every member's input."""

    def all_to_all(self, input: NDArray, output: NDArray, /) -> None:
        """Give member m piece m of every member's input, in member order."""

    def permute(self, input: NDArray, output: NDArray, sources: tuple[int, ...], /) -> None:
        """Give member m the input of member `sources[m]`. If that is -1, its output is left alone."""

    def barrier(self) -> None:
        """Return once every member has arrived."""

    def agree(self, digest: int, name: str, nbytes: int, /) -> bool:
        """Return whether every member gave this 64-bit digest. The rest describes the call in errors."""
