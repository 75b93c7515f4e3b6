"""Knowing which tensors are DTensors, and their layouts, also while `tf.function` traces.

DTensor works layouts out only when it compiles a finished graph. But distcore has to choose collectives while
tracing, so it notes the layout of each argument and of each tensor that it lays out itself.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore import VarWrapper
from distcore_keras import storage
from distcore_tensorflow import _private, patches


@attrs.define
class _Notes:
    """What is known about the tensors of one graph, by their names."""

    layouts: dict[str, dtensor.Layout] = attrs.Factory(dict)
    meshes: dict[str, dtensor.Mesh | None] = attrs.Factory(dict)


_notes: weakref.WeakKeyDictionary[tf.Graph, _Notes] = weakref.WeakKeyDictionary()


def noted(tensor: tf.Tensor, layout: dtensor.Layout | None, mesh: dtensor.Mesh | None = None) -> tf.Tensor:
    """Remember a traced tensor's layout, or else only its mesh, and return the tensor."""
    if tf.is_symbolic_tensor(tensor):
        notes = _notes.setdefault(tensor.graph, _Notes())
        notes.meshes[tensor.name] = mesh if layout is None else layout.mesh
        if layout is not None:
            notes.layouts[tensor.name] = layout
    return tensor


def is_dtensor(tensor: tf.Tensor) -> bool:
    """Whether an eager tensor, a variable or its handle is on a mesh."""
    return ":CUSTOM:" in (tensor.device or "")


def layout_of(tensor: tf.Tensor) -> dtensor.Layout | None:
    """Return the layout of a DTensor. None if the tensor is ordinary, or traced and not noted."""
    if tf.is_symbolic_tensor(tensor):
        return _notes[tensor.graph].layouts.get(tensor.name) if tensor.graph in _notes else None
    if not is_dtensor(tensor):
        return None
    with outside_graphs():
        return dtensor.fetch_layout(tensor)


def mesh_of(tensor: tf.Tensor) -> dtensor.Mesh | None:
    """Return the mesh of a DTensor, or of those that a traced tensor is computed from. Else None."""
    if not _private.dtensor_has_started():
        return None
    if not tf.is_symbolic_tensor(tensor):
        layout = layout_of(tensor)
        return None if layout is None else layout.mesh
    meshes = _notes.setdefault(tensor.graph, _Notes()).meshes
    captured = {inner.name: outer for outer, inner in getattr(tensor.graph, "captures", ())}
    pending = [tensor]
    while pending:
        last = pending[-1]
        if last.name in meshes:
            pending.pop()
        elif last.name in captured:
            meshes[last.name] = mesh_of(captured[last.name])
        elif unseen := [source for source in last.op.inputs if source.name not in meshes]:
            pending += unseen
        else:
            found = (meshes[source.name] for source in last.op.inputs)
            meshes[last.name] = next((mesh for mesh in found if mesh is not None), None)
    return meshes[tensor.name]


def runs_on_mesh(graph: tf.Graph) -> bool:
    """Whether the graph is known to have a DTensor, so that DTensor will run all of it."""
    return graph in _notes and any(mesh is not None for mesh in _notes[graph].meshes.values())


def outside_graphs() -> contextlib.AbstractContextManager[Any]:
    """Return a scope in which operations run at once. In eager code it leaves tapes recording."""
    return contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope()


@attrs.frozen
class ArgumentType(tf.types.experimental.TraceType):
    """A type of a tensor argument of `tf.function` that says more than its spec, and so has other traces."""

    spec: Any

    def to_tensors(self, value: Any) -> list[tf.Tensor]:
        return self.spec.to_tensors(value)

    def from_tensors(self, tensors: Iterator[tf.Tensor]) -> tf.Tensor:
        return next(tensors)

    def flatten(self) -> list[tf.TensorSpec]:
        return self.spec.flatten()

    def cast(self, value: Any, cast_context: Any) -> Any:
        return self.spec.cast(value, cast_context)


@attrs.frozen
class _OnMesh(ArgumentType):
    """The type by which `tf.function` tells a DTensor argument from others."""

    mesh: dtensor.Mesh = attrs.field(eq=dtensor.Mesh.to_string)
    layout: dtensor.Layout | None = attrs.field(eq=lambda layout: layout and layout.to_string())

    def is_subtype_of(self, other: Any) -> bool:
        if isinstance(other, _OnMesh):
            return attrs.evolve(self, spec=other.spec) == other and self.spec.is_subtype_of(other.spec)
        return self.spec.is_subtype_of(other)  # As an input_signature requires.

    def most_specific_common_supertype(self, others: Sequence[Any]) -> "_OnMesh | None":
        return self if all(other == self for other in others) else None

    def placeholder_value(self, placeholder_context: Any) -> Any:
        return noted(self.spec.placeholder_value(placeholder_context), self.layout, self.mesh)


@attrs.frozen
class _Wrapper(tf.types.experimental.TraceType):
    """The type of a `VarWrapper` argument, which `tf.function` would otherwise turn into a NumPy array."""

    wrapper: VarWrapper = attrs.field(eq=id)
    variable: tf.Variable = attrs.field(eq=id)
    """Resharding replaces it, and the function must then be traced again."""

    def is_subtype_of(self, other: Any) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Sequence[Any]) -> "_Wrapper | None":
        return self if all(other == self for other in others) else None

    def placeholder_value(self, placeholder_context: Any) -> Any:
        return self.wrapper


def _wrapper_type(wrapper: VarWrapper, context: Any) -> _Wrapper:
    return _Wrapper(wrapper, storage(wrapper.raw_var))


VarWrapper.__tf_tracing_type__ = _wrapper_type  # type: ignore[attr-defined]


def noting_arguments() -> contextlib.AbstractContextManager[None]:
    """Have `tf.function` trace once for each layout of its arguments, as DTensor compiles once for each."""
    return patches.wrapping({patches.TRACING_TYPE: _type_with_layout, patches.TYPING_AN_ARGUMENT: _mark})


def _type_with_layout(original: Callable[..., Any], tensor: tf.Tensor, context: Any) -> Any:
    if isinstance(spec := original(tensor, context), _OnMesh):  # Another open runtime has seen to it.
        return spec
    if not hasattr(context, "distcore_argument") or tensor.dtype in (tf.resource, tf.variant):
        return spec
    return spec if (mesh := mesh_of(tensor)) is None else _OnMesh(spec, mesh, layout_of(tensor))


def _mark(
    original: Callable[..., Any], name: str, value: Any, kind: Any, context: Any, constraint: Any
) -> Any:
    context.distcore_argument = True  # TensorFlow's other uses of these types need real specs.
    return original(name, value, kind, context, constraint)
