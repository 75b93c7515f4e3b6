"""One checkpoint for any framework, mesh and process count."""

from distcore.checkpoint.api import export_model, load, read, save, save_async
from distcore.checkpoint.exporting import export
from distcore.checkpoint.manager import Manager
from distcore.checkpoint.pending import PendingSave
from distcore.checkpoint.state.walk import GlobalGenerators
from distcore.checkpoint.store import sharded_prefixes

__all__ = [
    "GlobalGenerators",
    "Manager",
    "PendingSave",
    "export",
    "export_model",
    "load",
    "read",
    "save",
    "save_async",
    "sharded_prefixes",
]
