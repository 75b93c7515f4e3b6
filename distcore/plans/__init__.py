"""Plans: how a model is laid out on a mesh, as data that no framework owns."""

from distcore.plans.naming import head_size_of, projection_role, use_by_name
from distcore.plans.parameters import Layout, Parameter, Use
from distcore.plans.plan import Plan

__all__ = ["Layout", "Parameter", "Plan", "Use", "head_size_of", "projection_role", "use_by_name"]
