"""The object that every check receives: the runtime, random inputs and assertions."""

import contextlib
import math
import re
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from distcore.runtime import Runtime
from distcore.runtime.sharded.manual import is_whole
from distcore.sharding import ShardingSpec
from distcore.tensors import nest
from distcore.tensors.dtypes import FLOATS, numpy_dtype

Function = Callable[..., Any]


class Case:
    """One rank's run of one check.

    A failed expectation is recorded, not raised, so the rank stays in step with the others.
    """

    def __init__(self, rt: Runtime, name: str, tracer: Callable[[Function], Function] | None = None) -> None:
        self.rt = rt
        self.tracer = tracer
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        """Gives the same draws on every rank."""
        self.failures: list[str] = []

    def random(self, shape: Sequence[int], dtype: str = "float32") -> np.ndarray:
        """Draw small whole numbers, whose sums every dtype holds exactly."""
        low, high = (0, 2) if dtype == "bool" else (0, 16) if dtype.startswith("u") else (-8, 8)
        return np.asarray(self.rng.integers(low, high, tuple(shape))).astype(numpy_dtype(dtype))

    def per_rank(self, shape: Sequence[int], dtype: str = "float32") -> np.ndarray:
        """Draw every rank's input, stacked, so that each rank can work out the right answer alone."""
        return self.random((self.rt.world_size, *shape), dtype)

    def mine(self, inputs: Any) -> Any:
        """Return this rank's entry as a tensor."""
        return self.rt.tensor(inputs[self.rt.rank])

    def modes(self, function: Function) -> list[Function]:
        """Return the function as it is and, if the job has a tracer, compiled."""
        return [function] if self.tracer is None else [function, self.tracer(function)]

    def collective(self, function: Function, tree: Any, expected: Any, note: str = "") -> None:
        """Expect a function of collectives to return exactly this, also traced if the backend can do that."""
        for run in self.modes(function) if self.rt.backend.traces_collectives else [function]:
            self.equal(run(tree), expected, f"{note}{'' if run is function else ' (traced)'}")

    def placed(self, tensor: Any, array: np.ndarray, spec: ShardingSpec, note: str = "") -> None:
        """Expect each local device to hold exactly its part of the array under the spec."""
        mesh, wanted = spec.mesh, []
        for device in (device.id for device in self.rt.local_devices if device.id in mesh):
            place, part = dict(zip(mesh.axis_names, np.argwhere(mesh.array == device)[0], strict=True)), array
            for dim in range(array.ndim):
                sizes = [mesh.axes[axis] for axis in spec.axes_of(dim)]
                position = [place[axis] for axis in spec.axes_of(dim)]
                index = np.ravel_multi_index(position, sizes) if sizes else 0
                step = -(-array.shape[dim] // math.prod(sizes))
                part = part[(*[slice(None)] * dim, slice(index * step, (index + 1) * step))]
            wanted.append(part)
        self.expect(tuple(tensor.shape) == array.shape, f"{note}: shape {tensor.shape}, not {array.shape}")
        self.equal(self.rt.local_shards(tensor), wanted, f"{note} under {spec}")

    def expect(self, condition: object, note: str = "") -> None:
        """Expect something to be true."""
        if not condition:
            frames = [frame for frame in traceback.extract_stack() if frame.name.startswith("check_")]
            self.failures.append(f"line {frames[-1].lineno}: {note or frames[-1].line}" if frames else note)

    def equal(self, actual: Any, expected: Any, note: str = "") -> None:
        """Expect a nest of tensors to have the shapes, dtypes and values of a nest of arrays."""
        for got, wanted in self._pairs(actual, expected, note):
            self.expect(got.dtype == wanted.dtype, f"{note}: dtype {got.dtype}, not {wanted.dtype}")
            if got.dtype.name in FLOATS:
                got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            self._compared(np.array_equal(got, wanted, equal_nan=True), got, wanted, note)

    def close(
        self, actual: Any, expected: Any, note: str = "", *, rtol: float = 1e-5, atol: float = 1e-7
    ) -> None:
        """Expect a nest of tensors to have the shapes and, within a tolerance, the values of another."""
        for got, wanted in self._pairs(actual, expected, note):
            near = np.allclose(got.astype(np.float64), wanted.astype(np.float64), rtol, atol, equal_nan=True)
            self._compared(near, got, wanted, note)

    @contextlib.contextmanager
    def raises(self, kind: type[BaseException], pattern: str = "") -> Iterator[None]:
        """Expect the block to raise an error whose message matches a regular expression."""
        try:
            yield
        except kind as error:
            message = str(error)
            self.expect(re.search(pattern, message, re.DOTALL), f"{message!r} does not match {pattern!r}")
        else:
            self.expect(False, f"no {kind.__name__} was raised")

    def _compared(self, same: object, got: np.ndarray, wanted: np.ndarray, note: str) -> None:
        if not same:
            shown = (np.array2string(array, threshold=24, precision=9) for array in (got, wanted))
            self.expect(False, f"{note}: {', not '.join(shown)}".replace("\n", ""))

    def _pairs(self, actual: Any, expected: Any, note: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        ops = self.rt.backend.ops
        leaves, arrays = (nest.flatten(ops, tree, is_whole)[0] for tree in (actual, expected))
        self.expect(len(leaves) == len(arrays), f"{note}: {len(leaves)} leaves, not {len(arrays)}")
        for leaf, array in zip(leaves, arrays, strict=False):
            got, wanted = self.rt.gather(leaf), self.rt.gather(array)
            self.expect(got.shape == wanted.shape, f"{note}: shape {got.shape}, not {wanted.shape}")
            if got.shape == wanted.shape:
                yield got, wanted
