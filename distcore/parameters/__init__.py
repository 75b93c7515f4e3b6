"""A model's parameters as plans and checkpoints see them, whatever the framework."""

from distcore.parameters.description import Parameter, Use
from distcore.parameters.naming import head_size_of, neutral_name, projection_role, use_by_name

__all__ = ["Parameter", "Use", "head_size_of", "neutral_name", "projection_role", "use_by_name"]
