"""Helpers for communication: checks, a background worker, and collectives in DTensor and torch.compile."""
