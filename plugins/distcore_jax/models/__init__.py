"""What the techniques in `parallel` share: walking models, their layouts and their optimizers."""
