"""Plans: how a model is laid out on a mesh, as data that no framework owns."""
