"""One distribution layer for PyTorch, JAX and TensorFlow."""
