"""Training with one replica, whose gradients the program computes by hand."""

from collections.abc import Callable
from typing import Any

from distcore.allreduce import Reduction
from distcore.backend import Training
from distcore.errors import UnsupportedError


class NumpyTraining(Training):
    def distribute(self, model: Any, optimizer: Any, reduction: Reduction) -> tuple[Any, Any]:
        return model, optimizer

    def value_and_grad(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        raise UnsupportedError(
            "NumPy has no autodiff. Use the torch, jax or tensorflow backend for gradients."
        )
