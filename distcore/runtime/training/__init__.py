"""What a correct training loop needs, written once over each backend's `Training`."""
