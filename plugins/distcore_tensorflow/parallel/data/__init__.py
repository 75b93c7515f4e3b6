"""Data parallelism: tapes average the gradients of replicas, and DTensor those of sharded variables."""

from typing import TYPE_CHECKING

from distcore.backend import Heap
from distcore_tensorflow.models.sharded_models import rows_under

if TYPE_CHECKING:
    from distcore_tensorflow.parallel.model import TensorFlowModel


def apply(model: "TensorFlowModel") -> None:
    """Have Keras's ``fit`` and ``evaluate`` run on sharded batches."""
    network, layout = model.models.network, model.layout
    if network.world_size > 1 and network.devices[0].type == "cpu" and not layout.axes("fsdp"):
        Heap.keep_freed_memory()  # Otherwise all ranks wait while one pages its gradients in again.
    for each in model.keras_models:
        model.models.fitting.add(each, None if layout.is_data_parallel else rows_under(layout))
