"""Checks for what JAX would silently get wrong: a rank's own values, padded rows and padded parameters."""
