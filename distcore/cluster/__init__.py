"""Descriptions of a job: its processes, their addresses and their devices."""

from distcore.cluster.address import Address
from distcore.cluster.cluster import Cluster
from distcore.cluster.devices import Device
from distcore.cluster.infeed import InfeedContext, current_infeed, infeed_scope

__all__ = ["Address", "Cluster", "Device", "InfeedContext", "current_infeed", "infeed_scope"]
