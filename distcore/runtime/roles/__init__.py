"""What a task does according to its role: placing variables, serving them, and training asynchronously."""

from distcore.runtime.roles.membership import alone
from distcore.runtime.roles.role import TaskRole

__all__ = ["TaskRole", "alone"]
