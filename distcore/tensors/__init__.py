"""What the core needs to know about a framework's tensors, and nests of them."""

from distcore.tensors.cell import StateCell
from distcore.tensors.dtypes import FLOATS, ITEM_SIZES, numpy_dtype
from distcore.tensors.ops import HostKernel, Shape, ShapeRule, Tensor, TensorOps

__all__ = [
    "FLOATS",
    "ITEM_SIZES",
    "HostKernel",
    "Shape",
    "ShapeRule",
    "StateCell",
    "Tensor",
    "TensorOps",
    "numpy_dtype",
]
