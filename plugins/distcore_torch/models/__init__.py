"""What several techniques and `checkpoints` share: models, sharded parameters and their gradients."""
