"""What `mesh`, `sharding` and `variables` are built of: layouts and linear maps."""
