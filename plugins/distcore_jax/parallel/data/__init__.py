"""Data parallelism. Batches are global arrays, so any way to take gradients gives one device's."""

import warnings

from distcore.allreduce import Reduction
from distcore.backend import Heap
from distcore_jax.guards import padded_rows
from distcore_jax.models import structure, trees
from distcore_jax.parallel.model import JaxModel


def apply(model: JaxModel) -> None:
    """Note how `Runtime.value_and_grad` is to reduce the model's gradients, and guard its batches."""
    registry, params = model.registry, structure.parameters(model.model)
    if not model.layout.is_data_parallel:
        warn_if_chosen(model.reduction, "They apply only under a data-parallel plan.")
    if registry.may_share_memory and not (model.layout.axes("fsdp") and model.layout.reshard_after_forward):
        Heap.keep_every_block()  # XLA takes a step's working memory as one block.
    registry.local_values.add_model(params)
    registry.set_reduction(params, model.reduction)
    if any(entry.path[-1:] == ("var",) for entry in trees.entries(model.model)):
        padded_rows.expect_batch_norm()


def warn_if_chosen(reduction: Reduction, why: str) -> None:
    """Say that the user's algorithm or compression, if there is one, goes unused."""
    if reduction.compression or not reduction.transport:
        warnings.warn(
            f"XLA reduces these gradients, without the algorithm and compression given to distribute. {why}",
            stacklevel=4,
        )
