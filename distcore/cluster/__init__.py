"""Descriptions of a job: its processes, their addresses and their devices."""

from distcore.cluster.address import Address
from distcore.cluster.cluster import Cluster
from distcore.cluster.devices import Device

__all__ = ["Address", "Cluster", "Device"]
