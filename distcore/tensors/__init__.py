"""What the core needs to know about a framework's tensors, and nests of them."""

from distcore.tensors.ops import HostKernel, Shape, ShapeRule, Tensor, TensorOps

__all__ = ["HostKernel", "Shape", "ShapeRule", "Tensor", "TensorOps"]
