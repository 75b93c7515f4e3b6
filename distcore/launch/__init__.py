"""Starting the processes of a job, relaying their output and making sure that they end."""

from distcore.launch.job import LocalJob, Node
from distcore.launch.launcher import launch

__all__ = ["LocalJob", "Node", "launch"]
