"""The PyTorch backend of distcore. Only `distcore_torch.ddp` and `distcore_torch.rows` are public."""
