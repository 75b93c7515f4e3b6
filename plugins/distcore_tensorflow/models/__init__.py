"""What the techniques share: a model's structure, its sharded variables, and running its code on DTensors."""
