"""The private API of JAX through which the guards follow sizes and copies to the host."""

from typing import Any

from jax._src import core

READING_A_DIMENSION = core, "_canonicalize_dimension"
"""Takes each entry of a shape that is given to JAX, and returns a plain number."""
MULTIHOST_UTILS, GATHERING_A_LEAF = "jax.experimental.multihost_utils", "_handle_array_process_allgather"
"""The function takes a leaf and `tiled`, and returns a NumPy array."""


def innermost(tracer: Any) -> Any:
    """Return the array, or the variable of a jaxpr, that a tracer stands for under all transformations."""
    while isinstance(tracer, core.Tracer):
        tracer = getattr(tracer, "primal" if hasattr(tracer, "primal") else "val", None)
    return tracer


def cuts_into_shards(program: Any) -> bool:
    """Whether a jaxpr is the one with which JAX spreads an array from one device over several."""
    return bool(program.jaxpr.debug_info.func_name == "_multi_slice")
