"""Seeded meshes, specs and shapes, and gradients of functions of sharded tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distcore.sharding import Mesh, ShardingSpec
from distcore.testing.case import Case

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 13)
"""Primes, sizes smaller than a mesh, and sizes that divide."""


def draws(case: Case, count: int) -> range:
    """Count a check's random draws. Real processes, which cost far more, take the first half."""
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
    """Draw an array of up to three dimensions, now and then empty, whose elements differ if they can."""
    shape = case.rng.choice(SIZES, case.rng.choice([0, 1, 2, 3], p=[0.04, 0.26, 0.5, 0.2]))
    if len(shape) and case.rng.random() < 0.08:
        shape[case.rng.integers(len(shape))] = 0
    if dtype != "float32":
        return case.random(shape.tolist(), dtype)
    return np.arange(1, 1 + shape.prod(), dtype=np.float32).reshape(shape)


def grid(case: Case) -> Mesh:
    """Return a mesh with axes x and y, where y has two devices if there are four or more that divide."""
    count = len(case.rt.devices)
    return case.rt.mesh(x=-1, y=2 if count % 2 == 0 and count > 2 else 1)


def expect_gradients(
    case: Case,
    function: Callable[..., Any],
    inputs: Sequence[Any],
    out_spec: ShardingSpec,
    weights: np.ndarray,
    expected: Sequence[np.ndarray],
    note: str = "",
) -> None:
    """Expect these gradients of ``sum(function(*inputs) * weights)``, eagerly and traced."""
    rt = case.rt
    if not rt.backend.differentiates:
        return

    def dot(result: Any, weight: Any) -> Any:
        total = rt.backend.ops.sum(result * weight)
        return rt.all_reduce(total, axis=out_spec.used_axes) if out_spec.used_axes else total

    product = rt.manual(dot, out_spec, ShardingSpec.replicated(out_spec.mesh))
    differentiate = rt.value_and_grad(lambda values, weight: product(function(*values), weight))
    placed = rt.shard(weights, out_spec)
    for run in case.modes(differentiate):
        mode = "" if run is differentiate else " (traced)"
        case.close(run(list(inputs), placed)[1], list(expected), f"gradient: {note}{mode}", atol=1e-5)
