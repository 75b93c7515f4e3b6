"""What several checks share: random layouts, models, the algorithms, and a check of gradients."""

import random
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from distcore.allreduce import AllReduceAlgorithm, CopyToDevice, Group, HierarchicalCopy, Peers, TwoLevel
from distcore.allreduce.algorithms.two_level import COMBINATIONS
from distcore.allreduce.spec import BUILT_IN, all_names, find_algorithm
from distcore.plans import Plan
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import Tensor
from distcore.testing.case import Case, Function

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 13)
"""Primes, sizes smaller than a mesh, and sizes that divide."""


def draws(case: Case, count: int) -> range:
    """Return the numbers of a check's random examples. A job of several processes runs only half."""
    return range(count if case.rt.world_size == 1 else (count + 1) // 2)


def random_mesh(case: Case, *, shuffled: bool = False) -> Mesh:
    """Draw a mesh of one to three axes over all devices."""
    rest, sizes = len(case.rt.devices), []
    for _ in range(case.rng.integers(3)):
        sizes.append(int(case.rng.choice([d for d in range(2, rest) if rest % d == 0] or [1])))
        rest //= sizes[-1]
    ids = np.arange(len(case.rt.devices))
    return Mesh(
        dict(zip("abc", [*sizes, rest], strict=False)), case.rng.permutation(ids) if shuffled else ids
    )


def random_spec(case: Case, mesh: Mesh, ndim: int) -> ShardingSpec:
    """Draw a spec in which most axes split some dimension, in any order."""
    entries: list[list[str]] = [[] for _ in range(ndim)]
    for axis in case.rng.permutation(mesh.axis_names).tolist():
        if ndim and case.rng.random() < 0.8:
            entries[case.rng.integers(ndim)].append(axis)
    return ShardingSpec(mesh, entries)


def random_array(case: Case, dtype: str = "float32") -> np.ndarray:
    """Draw an array of up to three dimensions, sometimes empty. In float32 all its elements differ."""
    shape = case.rng.choice(SIZES, case.rng.choice([0, 1, 2, 3], p=[0.04, 0.26, 0.5, 0.2]))
    if len(shape) and case.rng.random() < 0.08:
        shape[case.rng.integers(len(shape))] = 0
    if dtype != "float32":
        return case.random(shape.tolist(), dtype)
    return np.arange(1, 1 + shape.prod(), dtype=np.float32).reshape(shape)


def grid(case: Case) -> Mesh:
    """Return a mesh with axes x and y. The size of y is 2 for an even number of devices above 2, else 1."""
    count = len(case.rt.devices)
    return case.rt.mesh(x=-1, y=2 if count % 2 == 0 and count > 2 else 1)


def seed(number: int) -> None:
    """Seed the global generators of Python and NumPy."""
    random.seed(number)
    np.random.seed(number)


def distributed(case: Case, plan: Plan | None = None, w: Any = (1,), **options: Any) -> Any:
    """Return a distributed model whose one parameter is ``w``."""
    return case.rt.distribute({"w": case.rt.tensor(np.array(w, np.float32))}, plan, **options)


def collective_modes(case: Case, function: Function) -> list[Function]:
    """Return a function of collectives between processes and, if the backend can trace those, that traced."""
    return case.modes(function) if case.rt.backend.traces_collectives else [function]


def expect_gradients(
    case: Case, function: Function, inputs: Any, out_specs: Any, weights: Any, expected: Any, note: str = ""
) -> None:
    """Expect these gradients of ``sum(function(*inputs) * weights)``, eagerly and traced.

    If the function returns a list, `out_specs` and `weights` are lists too, and the sums are added.
    """
    rt, several = case.rt, isinstance(out_specs, list)
    if not rt.backend.differentiates:
        return
    specs, arrays = (out_specs, weights) if several else ([out_specs], [weights])

    def dot(result: Any, weight: Any, spec: ShardingSpec) -> Any:
        total = rt.backend.ops.sum(result * weight)
        return rt.all_reduce(total, axis=spec.used_axes) if spec.used_axes else total

    whole = ShardingSpec(specs[0].mesh, [])
    product = rt.manual(lambda *pair: sum(map(dot, *pair, specs)), (specs, specs), whole)

    def loss(values: Any, factors: Any) -> Any:
        return product(function(*values) if several else [function(*values)], factors)

    differentiate, placed = rt.value_and_grad(loss), list(map(rt.shard, arrays, specs))
    for run in case.modes(differentiate):
        mode = "" if run is differentiate else " (traced)"
        case.close(run(inputs, placed)[1], expected, f"gradient: {note}{mode}", atol=1e-5)


def every_algorithm(devices: int) -> dict[str, AllReduceAlgorithm]:
    """Return each kind of algorithm by name, also those of plugins. Two-level ones get two groups."""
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
    """Runs an algorithm, and records the name, tensor shape and first argument of each collective."""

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
