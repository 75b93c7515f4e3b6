"""The contract between the core and a framework's plugin."""

from distcore.backend.contract import Backend, Job
from distcore.backend.info import BackendInfo
from distcore.backend.network import Lane, Network
from distcore.backend.sharding import Region, Sharding
from distcore.backend.training import Training
from distcore.hooks import hookimpl

__all__ = ["Backend", "BackendInfo", "Job", "Lane", "Network", "Region", "Sharding", "Training", "hookimpl"]
