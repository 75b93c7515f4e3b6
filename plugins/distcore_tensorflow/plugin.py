"""The entry point."""

from distcore.backend import BackendInfo, hookimpl


@hookimpl
def distcore_backends() -> list[BackendInfo]:
    return [
        BackendInfo(
            name="tensorflow",
            factory="distcore_tensorflow.backend:TensorFlowBackend",
            requires="tensorflow",
            install="tensorflow",
            also_imports=("jax",),
        )
    ]
