"""The PyTorch backend of distcore."""
