"""Reductions over groups of processes or devices."""
