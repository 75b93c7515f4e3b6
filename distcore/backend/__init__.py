"""The contract between the core and a plugin. Its optional parts are in `checkpoints` and `roles`."""

from distcore.backend.contract import Backend, Job
from distcore.backend.info import BackendInfo
from distcore.backend.network import Lane, Network, Partition
from distcore.backend.patching import Patch
from distcore.backend.sharding import Body, Program, Region, Sharding
from distcore.backend.training import Feed, Step, Training
from distcore.backend.worker import Worker
from distcore.hooks import hookimpl
from distcore.parallel import Layout, ParallelModel
from distcore.parameters import Parameter, Use
from distcore.sharding.tiled import Tiling
from distcore.tensors.devices import LocalDevices
from distcore.tensors.sparse import Entries
from distcore.variables.storage import Storage, Write
from distcore.variables.wrapper import Placement

__all__ = [
    "Backend",
    "BackendInfo",
    "Body",
    "Entries",
    "Feed",
    "Job",
    "Lane",
    "Layout",
    "LocalDevices",
    "Network",
    "ParallelModel",
    "Parameter",
    "Partition",
    "Patch",
    "Placement",
    "Program",
    "Region",
    "Sharding",
    "Step",
    "Storage",
    "Tiling",
    "Training",
    "Use",
    "Worker",
    "Write",
    "hookimpl",
]
