"""From the names and layouts of other libraries' files to those of a model, and back."""
