"""Data parallelism: tapes average the gradients of replicas, and DTensor those of sharded variables."""

from distcore.backend import Heap
from distcore_tensorflow.parallel.model import TensorFlowModel


def apply(model: TensorFlowModel) -> None:
    """Have Keras's ``fit`` and ``evaluate`` run on sharded batches."""
    models, layout = model.models, model.layout
    is_alone = models.network.world_size == 1
    if not is_alone and models.network.devices[0].type == "cpu" and not layout.axes("fsdp"):
        Heap.keep_freed_memory()  # Every rank waits for whichever has had to page its gradients in again.
    for each in model.keras_models:
        models.feeding.add(each)
        if not layout.is_data_parallel:
            models.sharded.take_over_fit(each, layout)
        elif not is_alone:
            models.fitting.add(each)
