"""Noticing that another rank is late or gone, and saying which and why."""

from distcore.watch.watchdog import Watchdog, explain

__all__ = ["Watchdog", "explain"]
