"""Arrays, pytrees and Flax NNX objects in checkpoints. Variables are updated one at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax.sharding import NamedSharding, make_single_device_sharding

from distcore import ArgumentError
from distcore.backend import Tiling, Write
from distcore.backend.checkpoints import Cell, Checkpoints, Dims, Node, Parts, window
from distcore.sharding import ShardingSpec
from distcore.tensors import Tensor
from distcore_jax import _private
from distcore_jax.models import trees
from distcore_jax.models.optimizer_state import OptaxState, is_optimizer
from distcore_jax.models.replicas import is_key
from distcore_jax.models.structure import is_nnx, is_object
from distcore_jax.models.trees import Entry
from distcore_jax.sharded import arrays
from distcore_jax.variables import RefStorage


class JaxCheckpoints(Checkpoints):
    def open(self, node: Any) -> Node | None:
        if trees.is_variable(node):
            return _variable(node)
        if isinstance(node, jax.Array | jax.Ref | jax.ShapeDtypeStruct):
            return _array(node)
        if is_optimizer(node):
            return OptaxState(node, _leaf)
        if is_object(node):
            return self._object(node)
        if trees.is_transformation(node):
            raise ArgumentError("it is an Optax transformation. Pass the state that its init returns")
        return None if type(node).__module__ in ("builtins", "collections") else _container(node)

    def unpack(self, value: Any) -> tuple[Tensor, Tiling | None]:
        if not isinstance(value, jax.ShapeDtypeStruct):
            return super().unpack(value)
        if isinstance(value.sharding, NamedSharding) and value.sharding.mesh.empty:
            return value.update(sharding=None), None
        if value.sharding is None or _private.is_off_mesh(value.sharding):
            return value, None
        spec: Any = self.sharding.from_native(value.sharding)
        value.sharding.shard_shape(value.shape)  # Refuses sizes that do not divide.
        return value, Tiling(value.shape, spec.with_ndim(value.ndim))

    def shards(self, native: Tensor, tiling: Tiling | None) -> list[Tensor]:
        if isinstance(native, jax.ShapeDtypeStruct):
            raise ArgumentError("it is a ShapeDtypeStruct, which has no values. Pass an array")
        if tiling is None:
            return [native]
        held = arrays.buffers(native)
        return [held[device] for device in self._devices(tiling.spec)]

    def build(self, shards: Sequence[np.ndarray], like: Tensor, tiling: Tiling | None) -> Tensor:
        if tiling is None:
            if isinstance(like, jax.Array):
                return self.ops.adopt(shards[0], like)
            array = self.ops.adopt(shards[0], None)
            return array if like.sharding is None else jax.device_put(array, like.sharding)
        placed = {
            device: _private.adopt(shard, make_single_device_sharding(device), device, True)
            for device, shard in zip(self._devices(tiling.spec), shards, strict=True)
        }
        # The very same sharding, or the next step would be compiled anew.
        return arrays.assemble(placed, like.shape, like.sharding)

    def _devices(self, spec: ShardingSpec) -> list[jax.Device]:
        devices = dict(zip(spec.mesh.device_ids, self.sharding.register(spec.mesh).devices.flat, strict=True))
        return [devices[i] for i in self.sharding.local_ids(spec.mesh)]

    def _object(self, model: Any) -> Parts:
        children: dict[str, Any] = {}
        for entry in trees.entries(model):
            inner = next((each for each in entry.owners if is_object(each) and is_optimizer(each)), None)
            if inner is not None:
                depth = next(i for i, owner in enumerate(entry.owners) if owner is inner)
                children[".".join(entry.path[:depth])] = inner
            elif not trees.is_transformation(entry.leaf):
                children[".".join(entry.path)] = _described(entry)

        def rebuild(loaded: dict[str, Any]) -> Any:
            return trees.replace(model, lambda entry: loaded.get(".".join(entry.path), entry.leaf))

        return Parts(children, rebuild)


def _array(array: Any) -> Cell:
    if isinstance(array, jax.Ref):
        storage = RefStorage(array)

        def assign(value: jax.Array) -> Any:
            storage.write(value, Write("assign"))
            return array

        return Cell(storage.read, assign, id(array))
    return _holding(lambda: array, lambda value: value)


def _holding(get: Any, put: Any) -> Cell:
    """Random keys are stored as their bits."""
    if isinstance(get(), np.generic):
        return Cell(lambda: np.asarray(get()), lambda value: put(value[()]))
    if not is_key(get()):
        return Cell(get, put)
    dtype = get().dtype

    def bits() -> Any:
        if isinstance(key := get(), jax.Array):
            return jax.random.key_data(key)
        return jax.eval_shape(jax.random.key_data, key).update(sharding=key.sharding)

    return Cell(bits, lambda new: put(jax.random.wrap_key_data(new, dtype=dtype)), random=True, local=True)


def _variable(variable: Any) -> Cell | Parts:
    def put(value: Any) -> Any:
        if value is not variable.get_raw_value():
            variable.set_raw_value(value)
        return variable

    held = variable.get_raw_value()
    if isinstance(held, jax.Ref) or not trees.is_tensor(held):
        return Parts({"": held}, lambda loaded: put(loaded[""]))
    is_random = is_nnx(variable, "RngState")
    cell = _holding(variable.get_raw_value, put)
    if isinstance(held, jax.ShapeDtypeStruct):
        cell = attrs.evolve(cell, backup=lambda: functools.partial(put, held))
    return attrs.evolve(cell, identity=id(variable), random=cell.random or is_random, local=is_random)


def _leaf(leaf: Any) -> Any:
    """Return the cell of a leaf, or else something that the core opens in its turn."""
    if not trees.is_variable(leaf):
        return _array(leaf) if trees.is_tensor(leaf) or isinstance(leaf, jax.Ref) else leaf
    if not isinstance(held := leaf.get_raw_value(), jax.Ref):
        return _variable(leaf)
    cell = _array(held)
    return attrs.evolve(cell, put=lambda value: (cell.put(value), leaf)[1])


def _described(entry: Entry) -> Any:
    cell = _leaf(entry.leaf)
    if not isinstance(cell, Cell) or not entry.owners:
        return cell
    layer, name = entry.owners[-1], entry.path[-1]
    # Other frameworks keep the layers of a sequence directly under their numbers.
    kept = [
        part
        for part, owner in zip(entry.path, entry.owners, strict=False)
        if not (part == "layers" and is_nnx(owner, "Sequential"))
    ]
    dims = _dims(layer, name)
    return attrs.evolve(
        cell,
        dims=dims if dims and len(dims) == entry.value.ndim else None,
        flipped=name == "kernel" and getattr(layer, "transpose_kernel", False),
        transposed=name == "kernel" and is_nnx(layer, "ConvTranspose"),
        position=".".join(kept) if len(kept) < len(entry.path) else None,
    )


def _dims(layer: Any, name: str) -> Dims | None:
    if name == "embedding" and is_nnx(layer, "Embed"):
        return "in", "out"
    if is_nnx(layer, "LinearGeneral") and name in ("kernel", "bias"):
        return ("in",) * len(layer.in_features) * (name == "kernel") + ("out",) * len(layer.out_features)
    if name != "kernel":
        return None
    if is_nnx(layer, "Conv") or is_nnx(layer, "ConvTranspose"):
        features = ("out", "in") if getattr(layer, "transpose_kernel", False) else ("in", "out")
        return *window(np.size(layer.kernel_size)), *features
    return ("in", "out") if is_nnx(layer, "Linear") else None


def _container(node: Any) -> Parts | None:
    if (opened := trees.open_node(node)) is None:
        return None
    children, structure = opened
    is_box = trees.is_box(node) and len(children) == 1
    named = {"" if is_box else jax.tree_util.keystr(keys, simple=True): child for keys, child in children}
    return Parts(named, lambda loaded: structure.unflatten(loaded[name] for name in named))
