"""The NumPy backend of distcore."""
