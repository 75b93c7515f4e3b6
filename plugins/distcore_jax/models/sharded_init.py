"""Building a model without its memory, or with only each device's share of it."""

import hashlib
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.core import jaxpr_as_fun

from distcore import ArgumentError
from distcore.backend import Network
from distcore_jax.guards.local_values import LocalValues
from distcore_jax.jaxprs import record
from distcore_jax.models import trees
from distcore_jax.models.optimizers import Layouts
from distcore_jax.models.structure import is_object


class ShardedInit:
    """A factory that has been traced.

    Attributes:
        model: What it returns, with a `jax.ShapeDtypeStruct` for each array.
    """

    def __init__(self, factory: Callable[[], Any]) -> None:
        try:
            self._program, self._build = record(lambda: _with_arrays_as_data(factory()))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ArgumentError(
                "The model's factory must work under jax.jit, but it reads the values of its arrays. Change "
                f"that, or build the model whole and distribute it. JAX says: {error}"
            ) from error
        self._shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in self._program.out_avals]
        self.model = self._build(self._shapes)

    def build(self, known: Layouts, network: Network, local_values: LocalValues) -> Any:
        """Return the model, in which each device has computed only its own shards."""
        found = {id(e.value): known.of(e) for e in trees.entries(self.model) if trees.is_tensor(e.value)}
        layouts = [found.get(id(shape)) or known.replicated(shape.shape) for shape in self._shapes]

        def shards() -> list[jax.Array]:
            values = jaxpr_as_fun(self._program)()
            return [stored.storage_of(value) for stored, value in zip(layouts, values, strict=True)]

        lowered = jax.jit(shards, out_shardings=[stored.sharding for stored in layouts]).lower()
        digests = {
            "code": hashlib.sha256(lowered.as_text().encode()).hexdigest(),
            "constants": local_values.digest_of_constants(self._program),  # The text may leave arrays out.
        }
        if other := network.world().first_difference("create", digests):
            raise ArgumentError(
                f"create: the factory builds another model on rank {other[1]} than on rank 0. Each rank "
                "computes only its share, so give it the same seed and weights on all ranks, or build the "
                "model whole and distribute it."
            )
        made = jax.block_until_ready(lowered.compile()())
        return self._build([stored.around(value) for stored, value in zip(layouts, made, strict=True)])


def _with_arrays_as_data(model: Any) -> Any:
    """Declare traced arrays in NNX attributes as data, which NNX would otherwise take for constants."""
    for path, leaf, owners in trees.entries(model):
        if isinstance(leaf, Tracer) and owners and is_object(owners[-1]):
            setattr(owners[-1], path[-1], sys.modules["flax.nnx"].data(leaf))
    return model
