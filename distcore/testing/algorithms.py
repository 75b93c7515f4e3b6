"""The algorithms that the suite runs, and a way to see what they send."""

from collections.abc import Sequence
from typing import Any

import attrs

from distcore.allreduce import AllReduceAlgorithm, Group, Peers
from distcore.allreduce.algorithms import CopyToDevice, HierarchicalCopy, TwoLevel
from distcore.allreduce.algorithms.two_level import COMBINATIONS
from distcore.allreduce.names import BUILT_IN, all_names
from distcore.allreduce.spec import find_algorithm
from distcore.tensors import Tensor


def every_algorithm(devices: int) -> dict[str, AllReduceAlgorithm]:
    """Return each kind of algorithm, plugins' too, by name. Those of two levels get two unequal workers."""
    specs = ["auto", "nccl", "shm/native", "copy", "dgx1", "xring", "xring#2", "rechd", "psgpu#2", "pscpu#2"]
    specs += ["pscpu:8:xring", *["gcp_v100"] * (devices == 8)]
    specs += [name for name in all_names() if name not in BUILT_IN]
    algorithms = {spec: find_algorithm(spec) for spec in specs}
    algorithms["copy on the CPU"] = CopyToDevice(on_cpu=True)
    if devices > 1:
        workers = [range(0, devices, 2), range(1, devices, 2)]
        algorithms["hierarchical"] = HierarchicalCopy(workers)
        algorithms |= {name: TwoLevel(name, groups=workers) for name in COMBINATIONS}
    return algorithms


@attrs.define(eq=False)
class RecordingAlgorithm(AllReduceAlgorithm):
    """Runs an algorithm, and notes each call that it makes on a group: name, tensor shape and argument."""

    inner: AllReduceAlgorithm
    calls: list[tuple[str, tuple[int, ...], Any]] = attrs.Factory(list)
    routes: list[str] = attrs.Factory(list)
    """For each call, "native" or "shared"."""

    def all_reduce(
        self, peers: Peers, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False
    ) -> list[Tensor]:
        return self.inner.all_reduce(peers.wrapped(self._watched), tensors, op, overwrite=overwrite)

    def _watched(self, peers: Peers, group: Group) -> Any:
        calls, routes = self.calls, self.routes

        class Watched:
            def __getattr__(self, name: str) -> Any:
                def call(tensor: Any, *arguments: Any, **options: Any) -> Any:
                    first = tensor[0] if isinstance(tensor, list) else tensor
                    calls.append((name, tuple(first.shape), arguments[0] if arguments else None))
                    routes.append("native" if group is peers.native else "shared")
                    return getattr(group, name)(tensor, *arguments, **options)

                return call

        return Watched()
