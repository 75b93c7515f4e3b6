"""How PyTorch's functions run on batches, by family. Importing this fills in the tables."""

from distcore_torch.rows.rules import (  # noqa: F401
    attributes,
    collectives,
    dimensions,
    elementwise,
    gradients,
    indexing,
    layers,
    losses,
    products,
    reductions,
    shapes,
)
