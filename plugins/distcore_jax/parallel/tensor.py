"""Tensor parallelism. XLA's partitioner splits the computation as the parameters are split."""

from distcore_jax.models.exchange import Exchanges
from distcore_jax.parallel.model import JaxModel


def apply(model: JaxModel) -> None:
    """Have the shared-memory kernel add up the results of row-parallel layers, where it can."""
    model.registry.exchanges = Exchanges
