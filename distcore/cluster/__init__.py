"""Descriptions of a job: its processes, their roles, their addresses and their devices."""

from distcore.cluster.address import Address
from distcore.cluster.cluster import Cluster, Task
from distcore.cluster.device_names import DeviceName, make_device_string, parse_device_string
from distcore.cluster.devices import Device
from distcore.cluster.infeed import InfeedContext, current_infeed, infeed_scope
from distcore.cluster.job_spec import JobSpec
from distcore.cluster.placers import LeastLoadedPlacer, VarPlacer

__all__ = [
    "Address",
    "Cluster",
    "Device",
    "DeviceName",
    "InfeedContext",
    "JobSpec",
    "LeastLoadedPlacer",
    "Task",
    "VarPlacer",
    "current_infeed",
    "infeed_scope",
    "make_device_string",
    "parse_device_string",
]
