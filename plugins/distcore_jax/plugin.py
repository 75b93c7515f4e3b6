"""The entry point."""

from distcore.backend import BackendInfo, hookimpl


@hookimpl
def distcore_backends() -> list[BackendInfo]:
    return [
        BackendInfo(
            name="jax", factory="distcore_jax.backend:JaxBackend", requires="jax", install="jax flax optax"
        )
    ]
