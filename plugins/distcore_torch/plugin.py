"""The entry point."""

from distcore.backend import BackendInfo, hookimpl


@hookimpl
def distcore_backends() -> list[BackendInfo]:
    factory = "distcore_torch.backend:TorchBackend"
    return [BackendInfo(name="torch", factory=factory, requires="torch", install="torch")]
