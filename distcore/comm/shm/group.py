"""Collectives on a framework's tensors through the shared-memory kernel."""

from collections.abc import Sequence

import numpy as np

from distcore.comm.group import Group
from distcore.comm.shm import Channel
from distcore.control.checks import CollectiveChecker
from distcore.tensors import HostKernel, ShapeRule, Tensor, TensorOps


class SharedMemoryGroup(Group):
    """Processes of one host. The kernel streams many tensors as one, so nothing is packed."""

    def __init__(self, checker: CollectiveChecker, channel: Channel, size: int, index: int) -> None:
        self._ops = checker.ops
        self._current = checker.lanes.current
        self._channel = channel
        self._size = size
        self._index = index

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        dtype = self._ops.dtype(tensors[0])
        return self._on_host(
            lambda inputs, outputs: self._channel.all_reduce(inputs, outputs, dtype, op),
            tensors,
            overwrite=overwrite,
        )

    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        return self._on_host(
            lambda inputs, outputs: self._channel.broadcast(inputs, outputs, root),
            tensors,
            overwrite=overwrite,
        )

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._gather(tensor, lambda shape: (self._size, *shape))

    def all_gather_rows(self, ops: TensorOps, tensor: Tensor) -> Tensor:
        return self._gather(tensor, lambda shape: (self._size * shape[0], *shape[1:]))

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        return self._scatter(stacked, op, lambda shape: shape[1:])

    def reduce_scatter_rows(self, ops: TensorOps, tensor: Tensor, members: int, op: str) -> Tensor:
        return self._scatter(tensor, op, lambda shape: (shape[0] // members, *shape[1:]))

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return self._on_host(
            lambda inputs, outputs: self._channel.all_to_all(inputs[0], outputs[0]), [stacked]
        )[0]

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        senders = {target: source for source, target in pairs}
        sources = tuple(senders.get(member, -1) for member in range(self._size))

        def kernel(inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
            self._channel.permute(inputs[0], outputs[0], sources)
            if self._index not in senders:
                outputs[0].fill(0)

        return self._on_host(kernel, [tensor])[0]

    def barrier(self) -> None:
        # Through the backend, so that a barrier in traced code runs with the code and not with the trace.
        self._on_host(lambda inputs, outputs: self._channel.barrier(), [])

    def _gather(self, tensor: Tensor, result_shape: ShapeRule) -> Tensor:
        return self._on_host(
            lambda inputs, outputs: self._channel.all_gather(inputs[0], outputs[0]), [tensor], result_shape
        )[0]

    def _scatter(self, tensor: Tensor, op: str, result_shape: ShapeRule) -> Tensor:
        dtype = self._ops.dtype(tensor)
        return self._on_host(
            lambda inputs, outputs: self._channel.reduce_scatter(inputs[0], outputs[0], dtype, op),
            [tensor],
            result_shape,
        )[0]

    def _on_host(
        self,
        kernel: HostKernel,
        tensors: Sequence[Tensor],
        result_shape: ShapeRule = tuple,
        *,
        overwrite: bool = False,
    ) -> list[Tensor]:
        # The check shares this host callback, since a second callback would cost far more than the check.
        kernel = call.hosted(kernel) if (call := self._current.call) else kernel
        return self._ops.on_host(kernel, tensors, result_shape, overwrite=overwrite)
