"""Tensor parallelism. DTensor splits the computation as the variables are split."""

from distcore_tensorflow.parallel.model import TensorFlowModel


def apply(model: TensorFlowModel) -> None:
    """Have convolutions read their weights whole, since DTensor cannot split them by channels."""
    for each in model.described:
        if each.is_convolved:
            model.parameter_layouts[each.parameter.path].gather_on_use(model.layout.axes("tensor"))
