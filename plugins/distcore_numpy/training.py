"""Training on a `Mesh` of simulated devices. The program computes any gradients by hand."""

from typing import Any

import numpy as np

from distcore.backend import NestTraining
from distcore.tensors import Tensor


class NumpyTraining(NestTraining):
    global_batches = True

    def sum_of_squares(self, gradients: Any) -> Tensor:
        return super().sum_of_squares([np.asarray(gradient) for gradient in gradients])
