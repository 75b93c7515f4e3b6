"""Looking through the transformations that are under way."""

from jax._src import core
from jax._src.interpreters import partial_eval


def is_under_staging() -> bool:
    """Whether any enclosing transformation records a program, as `jax.jit` around `jax.grad` does."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None
