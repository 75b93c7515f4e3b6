"""Sharded tensors, written once over each backend's `Sharding`."""
