"""Plans: how a model is laid out on a mesh, as data that no framework owns. `parallel` gives it meaning."""

from distcore.plans.plan import Plan

__all__ = ["Plan"]
