"""What a task does according to its role: placing variables, serving them, and training asynchronously."""

from distcore.runtime.roles.api import RolesApi
from distcore.runtime.roles.membership import alone

__all__ = ["RolesApi", "alone"]
