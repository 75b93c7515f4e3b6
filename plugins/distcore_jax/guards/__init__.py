"""What JAX would take on trust, looked at when a compiled function is called."""
