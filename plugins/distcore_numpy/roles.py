"""Arrays on simulated devices. One that has been placed is a `ShardedArray` with a single shard."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distcore import ArgumentError
from distcore.backend.roles import Roles, Variable
from distcore.cluster import DeviceName
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import Tensor, nest
from distcore_numpy.array import ShardedArray

_ARRAYS = (np.ndarray, ShardedArray)


class NumpyRoles(Roles):
    def variables(self, model: Any) -> list[Variable]:
        return [
            Variable(path, leaf.shape, leaf.dtype.name, leaf.dtype.itemsize, leaf)
            for path, leaf in zip(nest.dotted_paths(None, model), nest.flatten(None, model)[0], strict=True)
            if isinstance(leaf, _ARRAYS)
        ]

    def device_of(self, variable: Variable) -> DeviceName:
        first, *others = variable.native.shards if isinstance(variable.native, ShardedArray) else [0]
        if others:
            raise ArgumentError(f"{variable.path} is on several devices. Ask rt.spec_of for its layout.")
        return DeviceName(type="CPU", index=first)

    def move(self, model: Any, devices: Mapping[str, int]) -> Any:
        leaves, rebuild = nest.flatten(None, model)
        pairs = zip(nest.dotted_paths(None, model), leaves, strict=True)
        return rebuild([self.transfer(x, devices[path]) if path in devices else x for path, x in pairs])

    def transfer(self, tensor: Tensor, device: int) -> Tensor:
        return ShardedArray.split(np.asarray(tensor), ShardingSpec(Mesh({"device": 1}, [device]), ()))
