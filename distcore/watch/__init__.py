"""Noticing that another rank is late or gone, and saying which and why."""
