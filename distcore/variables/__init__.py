"""One interface to every framework's variables, and the wrappers that build on it."""

from distcore.variables.forwarding import StackedVariable, TrackedVariable
from distcore.variables.placed import PlacedVariable
from distcore.variables.storage import Storage
from distcore.variables.wrapper import VarWrapper

__all__ = ["PlacedVariable", "StackedVariable", "Storage", "TrackedVariable", "VarWrapper"]
