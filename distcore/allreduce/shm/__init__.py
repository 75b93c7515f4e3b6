"""Collectives between the processes of one host, through shared memory."""

from distcore.allreduce.shm.channel import Channel
from distcore.allreduce.shm.memory import SharedMemory, probe

__all__ = ["Channel", "SharedMemory", "probe"]
