"""Applying a layout: `model` stores the state, and each technique of `distcore.parallel` has a step."""
