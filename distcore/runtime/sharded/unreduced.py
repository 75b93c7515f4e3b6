"""Finding the results of a traced manual function that lack a reduction, without any values."""

from collections.abc import Sequence

import attrs

from distcore.backend.sharding import Region
from distcore.comm.group import Group
from distcore.tensors import Tensor


@attrs.define
class Exchanged:
    """The results of the collectives in one trace."""

    agreed: list[Tensor] = attrs.Factory(list)
    """Those that all members of a group get alike."""
    moved: list[Tensor] = attrs.Factory(list)
    """The others. A function may build a reduction of its own from them, as a ring does."""

    def own_inputs(self, region: Region, result: Tensor, inputs: Sequence[Tensor]) -> list[int]:
        """Return the positions of the inputs that are certain to reach a result without any exchange."""
        found = region.sources(result, [*inputs, *self.agreed, *self.moved]) or ()
        if any(place >= len(inputs) + len(self.agreed) for place in found):
            return []
        return sorted(place for place in found if place < len(inputs))


class NotingGroup(Group):
    """Adds the results of another group's collectives to an `Exchanged`."""

    def __init__(self, exchanged: Exchanged, inner: Group) -> None:
        self._agreed, self._moved, self._inner = exchanged.agreed, exchanged.moved, inner

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        return [_noted(self._agreed, each) for each in self._inner.all_reduce(tensors, op)]

    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        return [_noted(self._agreed, each) for each in self._inner.broadcast(tensors, root)]

    def all_gather(self, tensor: Tensor) -> Tensor:
        return _noted(self._agreed, self._inner.all_gather(tensor))

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        return _noted(self._moved, self._inner.reduce_scatter(stacked, op))

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return _noted(self._moved, self._inner.all_to_all(stacked))

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return _noted(self._moved, self._inner.permute(tensor, pairs))

    def barrier(self) -> None:
        self._inner.barrier()


def _noted(results: list[Tensor], result: Tensor) -> Tensor:
    results.append(result)
    return result
