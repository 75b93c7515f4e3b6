"""DTensor layouts and per-device code, for `sharding` and `variables`."""
