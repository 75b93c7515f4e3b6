"""The entry point."""

from distcore.backend import BackendInfo, hookimpl


@hookimpl
def distcore_backends() -> list[BackendInfo]:
    return [BackendInfo(name="numpy", factory="distcore_numpy.backend:NumpyBackend")]
