"""Models of the transformers library, whose files have other names and layouts than the models."""
