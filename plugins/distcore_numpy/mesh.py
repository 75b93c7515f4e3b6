"""`Mesh` on NumPy: running a function on every simulated device."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from distcore.allreduce import Peers
from distcore.backend import Partition, Region
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import Tensor, TensorOps
from distcore_numpy.collectives import Rendezvous, ThreadEngine

Result = TypeVar("Result")


class ThreadRegion(Region):
    def __init__(self, ops: TensorOps, rendezvous: Rendezvous, mesh: Mesh, device: int) -> None:
        self.device = device
        self._ops = ops
        self._rendezvous = rendezvous
        self._mesh = mesh

    def peers(self, axes: tuple[str, ...]) -> Peers:
        return self._among(self._mesh.along(axes, self.device).device_ids)

    def _among(self, group: tuple[int, ...]) -> Peers:
        index = group.index(self.device)

        def split(groups: Partition) -> Peers:
            return self._among(tuple(group[i] for i in next(g for g in groups if index in g)))

        return ThreadEngine(self._rendezvous, group, self.device).as_peers(
            self._ops, len(group), index, split
        )

    def constrain(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        """Along the axes that are not manual, one thread holds the whole value."""
        return tensor


def run_on_devices(
    ops: TensorOps, mesh: Mesh, devices: Sequence[int], work: Callable[[ThreadRegion], Result]
) -> dict[int, Result]:
    """Return what `work` gives on each device, or raise the first error that any of them met."""
    rendezvous = Rendezvous()
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def run(device: int) -> None:
        try:
            results[device] = work(ThreadRegion(ops, rendezvous, mesh, device))
        except BaseException as error:
            errors.append(error)
        finally:
            rendezvous.finish(device)

    threads = [
        threading.Thread(
            target=contextvars.copy_context().run, args=(run, i), name="distcore-device", daemon=True
        )
        for i in devices
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results
