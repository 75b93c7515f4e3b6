"""One interface to every framework's variables, and the wrappers written once over it."""

from distcore.variables.placed import PlacedVariable
from distcore.variables.stacked import StackedVariable
from distcore.variables.storage import Storage
from distcore.variables.tracked import TrackedVariable
from distcore.variables.wrapper import VarWrapper

__all__ = ["PlacedVariable", "StackedVariable", "Storage", "TrackedVariable", "VarWrapper"]
