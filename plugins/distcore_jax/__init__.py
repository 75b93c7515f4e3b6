"""The JAX backend of distcore."""
