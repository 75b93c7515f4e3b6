"""Helpers for communication: ordering, failures, shared memory and TensorFlow's collective ops."""
