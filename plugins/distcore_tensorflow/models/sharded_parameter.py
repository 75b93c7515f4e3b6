"""A model's variables under a plan that splits something.

Each is stored as a DTensor, padded if its sizes do not divide. Reads, writes and gradients have its true
shape, so neither a model nor an optimizer ever sees padding.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore import ArgumentError, UnsupportedError
from distcore.backend import Placement, Tiling, Update, Write, require_owner_thread
from distcore.sharding import ShardingSpec
from distcore_keras import storage
from distcore_tensorflow import _private
from distcore_tensorflow.models.redirected import Redirected, transform
from distcore_tensorflow.sharded.layouts import layout_of, noted
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.tensors import dense
from distcore_tensorflow.variables import VariableStorage

_WRITES = {
    "assign": tf.raw_ops.AssignVariableOp,
    "add": tf.raw_ops.AssignAddVariableOp,
    "subtract": tf.raw_ops.AssignSubVariableOp,
}
_observers: list[Callable[[tf.Variable, np.ndarray | None], None]] = []
_updating = contextvars.ContextVar("updating", default=False)


@contextlib.contextmanager
def updating() -> Iterator[None]:
    """Return a scope in which variables are read as they are split, since only their shards are needed."""
    token = _updating.set(True)
    try:
        yield
    finally:
        _updating.reset(token)


@contextlib.contextmanager
def observing_writes(observer: Callable[[tf.Variable, np.ndarray | None], None]) -> Iterator[None]:
    """Return a scope in which each eager or traced `ShardedVariable.write_padded` is reported."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


class ParameterLayout:
    """The layouts of one variable."""

    def __init__(
        self, placement: Placement, placer: Placer, shape: Sequence[int], spec: ShardingSpec
    ) -> None:
        self.placement, self._placer = placement, placer
        spec, ndim = spec.with_ndim(len(shape)), len(shape)
        self.tiling = Tiling(tuple(shape), spec, any(len(spec.axes_of(dim)) > 1 for dim in range(ndim)))
        self.grid = grid = placer.grid(spec.mesh)
        even = [
            None if self.tiling.folded or size % spec.parts(dim) else spec.dims[dim]
            for dim, size in enumerate(shape)
        ]
        self.stored = grid.layout(self.tiling.storage_spec, len(self.tiling.storage_shape))
        self.resting = grid.layout(ShardingSpec(spec.mesh, even), ndim)
        """The layout without padding, which splits only the dimensions that divide. Gradients have it."""
        self._used = ShardingSpec(spec.mesh, even)
        self.gather_on_use([axis for axis, size in spec.mesh.axes.items() if size == 1])

    def gather_on_use(self, axes: Sequence[str]) -> None:
        """Have a model read the variable whole along these axes too."""
        self._used = ShardingSpec(self._used.mesh, [None if a in axes else a for a in self._used.dims])
        self.in_use = self.grid.layout(self._used, len(self.tiling.shape))

    def whole(self, shape: Sequence[int]) -> "ParameterLayout":
        """Return the layouts of a variable that is replicated on the same mesh."""
        return ParameterLayout(
            self.placement, self._placer, shape, ShardingSpec.replicated(self.tiling.spec.mesh)
        )

    def as_slices(self, gradient: Any) -> tf.IndexedSlices | None:
        """Lay out a sparse gradient, if DTensor can. Keras's optimizers square each slice on its own."""
        if not isinstance(gradient, tf.IndexedSlices) or not gradient.indices.shape.is_fully_defined():
            return None
        shape, mesh = self.tiling.shape, self.resting.mesh
        layout = dtensor.Layout([dtensor.UNSHARDED, *self.in_use.sharding_specs[1:]], mesh)
        values = tf.reshape(gradient.values, (*gradient.indices.shape, *shape[1:]))
        indices = pin(gradient.indices, dtensor.Layout.replicated(mesh, 1))
        return tf.IndexedSlices(pin(values, layout), indices, tf.constant(shape))

    def place(self, array: np.ndarray) -> tf.Tensor:
        """Return the storage for a value that all processes have."""
        return self.placement.unpack(self.placement.shard(array, self.tiling.spec))[0]

    def pad(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return the storage for a global or a traced value."""
        shape, padded = self.tiling.shape, self.tiling.spec.padded_shape(self.tiling.shape)
        # DTensor refuses to pad or cut a split dimension, so the layout is pinned on both sides.
        tensor = pin(tensor, self.resting)
        if self.tiling.is_padded:
            gaps = [(0, full - size) for size, full in zip(shape, padded, strict=True)]
            tensor = pin(tf.pad(tensor, gaps), self.resting)
        if self.tiling.folded:
            tensor = pin(tf.reshape(tensor, self.tiling.storage_shape), self.grid.whole(self.stored.rank))
        return pin(tensor, self.stored)

    def unpad(self, tensor: tf.Tensor) -> tf.Tensor:
        """Undo `pad`, giving the resting layout."""
        shape = self.tiling.shape
        if self.tiling.folded:
            tensor = pin(tensor, self.grid.whole(self.stored.rank))
            tensor = tf.reshape(tensor, self.tiling.spec.padded_shape(shape))
        if self.tiling.is_padded:
            tensor = tf.slice(pin(tensor, self.resting), [0] * len(shape), shape)
        return pin(tensor, self.resting)


def pin(tensor: tf.Tensor, layout: dtensor.Layout) -> tf.Tensor:
    """Have DTensor give a tensor a layout, unless it is known to have it."""
    held = layout_of(tensor)
    return tensor if held is not None and held == layout else noted(dtensor.relayout(tensor, layout), layout)


class ShardedVariable(Redirected):
    """A variable of a distributed model, or of its optimizer or metrics."""

    layouts: ParameterLayout

    @property
    def layout(self) -> dtensor.Layout:
        """The layout of the tensor that a read gives."""
        return self.layouts.resting if _updating.get() else self.layouts.in_use

    def read(self) -> tf.Tensor:
        require_owner_thread("A model under a plan that splits")
        layouts, layout = self.layouts, self.layout
        stored = noted(self.read_storage(), layouts.stored)
        with _private.stop_recording():
            value = pin(layouts.unpad(stored), layout)

        def backward(gradient: Any) -> list[Any]:
            if (slices := layouts.as_slices(gradient)) is not None:
                return [slices]
            # Without the first step the stored layout spreads into the op before, which may refuse it.
            return [pin(pin(dense(gradient), layout), layouts.resting)]

        _private.record_operation([value], [self.handle], backward)
        return value

    def refuse_export(self) -> NoReturn:
        raise UnsupportedError(
            f"{self.name!r} is sharded, so TensorFlow alone could not load a SavedModel of it. Call the "
            "Keras model's export on every rank, or first rt.distribute(model) without a plan."
        )

    def read_padded(self) -> tf.Tensor:
        """Return the storage, differentiably."""
        stored = noted(self.read_storage(), self.layouts.stored)
        _private.record_operation([stored], [self.handle], lambda g: [self.layouts.unpad(dense(g))])
        return stored

    def first_shard(self) -> tuple[tuple[slice, ...], tf.Tensor]:
        """Return which part this process's first device holds, and its storage. This is no collective."""
        tiling = self.layouts.tiling
        part = tiling.spec.slices(tiling.shape, self.layouts.grid.local_ids[0])
        return part, dtensor.unpack(self.read_storage())[0]

    def as_stored(self) -> Any:
        """Return the value as the plan splits it, which may take a `Tiled`."""
        return self.layouts.placement.pack(self.read_padded(), self.layouts.tiling)

    def write(self, update: Update, value: tf.Tensor) -> None:
        ordinary = tf.executing_eagerly() and layout_of(value) is None
        if ordinary:
            array = value.numpy()
            self.write_padded(update, self.layouts.place(array), np.asarray(array))
        else:
            self.write_padded(update, self.layouts.pad(value))

    def write_padded(self, update: Update, stored: tf.Tensor, whole: np.ndarray | None = None) -> Any:
        """Change the storage. `whole` is the value, if this rank has all of it."""
        for observer in _observers:
            observer(self, whole)
        return _WRITES[update](resource=self.handle, value=pin(stored, self.layouts.stored))

    def numpy(self) -> Any:
        """Return the whole value. If it is split, every rank calls this."""
        if not tf.executing_eagerly():
            raise ArgumentError(f"{self.name!r} has no value while tf.function traces. Read it outside.")
        with _private.stop_recording():
            return self.layouts.placement.gather(self.as_stored())[()]


class ShardedStorage(VariableStorage):
    """What `Runtime.wrap` sees of a `ShardedVariable`."""

    def read(self) -> tf.Tensor:
        return storage(self.raw).read_padded()

    def write(self, value: tf.Tensor, how: Write) -> Any:
        return storage(self.raw).write_padded(how.update, dense(value))

    def replace(self, value: tf.Tensor) -> NoReturn:
        raise UnsupportedError(
            f"A plan has laid out {self.raw.name!r}. To change its layout, distribute with another plan."
        )


def is_sharded(variable: Any) -> bool:
    """Whether this is a `ShardedVariable`, or a Keras variable around one."""
    return isinstance(storage(variable), ShardedVariable)


def adopt(variable: tf.Variable, layouts: ParameterLayout, value: np.ndarray | None = None) -> None:
    """Shard a variable in place. Its value, which is the default, is the same in every process."""
    if not (isinstance(variable, ShardedVariable) and variable.layouts.tiling == layouts.tiling):
        stored = layouts.place(np.asarray(variable.numpy()) if value is None else value)
        transform(variable, ShardedVariable, dtensor.DVariable(stored).handle, layouts.tiling.shape)
    variable.layouts = layouts


def fit_gradient(source: Any, gradient: Any) -> Any:
    """Return a source's gradient in its shape and its resting layout, if it is a sharded variable.

    One that comes out of a function that was traced on its own has the shape of the storage.
    """
    if gradient is None or not isinstance(variable := storage(source), tf.Variable):
        return gradient
    if not is_sharded(variable):
        if isinstance(variable, dtensor.DVariable):
            return gradient
        raise ArgumentError(
            f"The variable {variable.name!r} is trained with a sharded model but is not distributed, so "
            "ranks may differ in it. Make it before rt.distribute, as part of the model."
        )
    if (slices := variable.layouts.as_slices(gradient)) is not None:
        return slices
    layouts, gradient = variable.layouts, dense(gradient)
    is_stored = tuple(gradient.shape) == layouts.tiling.storage_shape
    return layouts.unpad(gradient) if is_stored else pin(gradient, layouts.resting)
