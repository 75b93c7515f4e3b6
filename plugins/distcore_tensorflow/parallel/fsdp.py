"""Fully sharded data parallelism. DTensor gathers a variable where it is read, and scatters its gradient."""

from distcore.backend import Heap
from distcore_tensorflow.parallel.model import TensorFlowModel


def apply(model: TensorFlowModel) -> None:
    """Have the model read its variables whole along the batch axes."""
    Heap.release_large_blocks()
    for layouts in model.parameter_layouts.values():
        layouts.gather_on_use(model.layout.axes("fsdp"))
