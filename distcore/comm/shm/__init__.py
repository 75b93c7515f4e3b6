"""Collectives between the processes of one host, through shared memory."""

from distcore.comm.shm.channel import Channel
from distcore.comm.shm.memory import SharedMemory, probe

__all__ = ["Channel", "SharedMemory", "probe"]
