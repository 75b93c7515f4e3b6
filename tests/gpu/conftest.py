"""The tests on GPUs. Each framework has a file, which needs no other framework.

    pytest tests/gpu/test_torch.py -k conformance

The other pieces are ``plans``, ``faults``, ``steps`` and, on PyTorch, ``features`` and ``streams``.
"""

import os
from pathlib import Path
from unittest import mock

import pytest
import shared_gpus
from check_jobs import SUPPORT

from distcore.cluster import gpus
from distcore.testing import run_checks

HERE = Path(__file__).parent
MOST_RANKS = 8
SETTINGS = {
    # Several processes use each GPU, so none may take all its memory.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    # The tolerances are those of float32.
    "NVIDIA_TF32_OVERRIDE": "0",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    # The fault suite forks its ranks, which PyTorch's other way of looking for GPUs rules out.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def pytest_addoption(parser):
    parser.addoption("--on-cpus", action="store_true", help="try the machinery of tests/gpu without a GPU")


def pytest_configure(config):
    if not config.getoption("--on-cpus") and not gpus.count(os.environ):
        raise pytest.UsageError(
            "These tests need an NVIDIA GPU, and neither CUDA_VISIBLE_DEVICES nor nvidia-smi lists one. "
            "With --on-cpus they run without, which shows nothing about GPUs."
        )


@pytest.fixture(scope="module", autouse=True)
def _devices(request, _own_environment):
    """Share the GPUs out, and fail every test of a framework that would compute elsewhere."""
    on_cpus = request.config.getoption("--on-cpus")
    real = [] if on_cpus else gpus._visible(os.environ)
    # The launcher counts the spare ones. CUDA reads no further than the first that it does not know.
    listed = [*real, *(f"GPU-spare{number}" for number in range(MOST_RANKS))]
    paths = [HERE / "startup", SUPPORT, *filter(None, [os.environ.get("PYTHONPATH")])]
    environ = {
        shared_gpus.REAL: ",".join(real),
        gpus.VISIBLE_DEVICES: ",".join(listed),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
    with mock.patch.dict(os.environ, SETTINGS | environ):
        name = "ranks_are_on_cpus" if on_cpus else "ranks_are_on_gpus"
        run_checks(request.module.BACKEND, HERE / "device_checks.py", processes=2, select=name).require(name)
        yield
