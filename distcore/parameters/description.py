"""The values in which a backend describes a model's parameters."""

import attrs


@attrs.frozen
class Use:
    """How one layer uses a parameter.

    A parameter has several uses if it is tied, or if an attention layer can be named as a whole besides the
    projection that owns the parameter.
    """

    layer: str
    """The layer's dotted path; empty for the model itself."""
    name: str
    """The parameter's path within the layer, as the framework spells it."""
    in_dim: int | None = None
    """The dimension that an ``in`` rule on the layer splits: input features, or an embedding's rows."""
    out_dim: int | None = None
    """The dimension that an ``out`` rule splits: output features, or an attention layer's heads."""

    @property
    def path(self) -> str:
        return f"{self.layer}.{self.name}" if self.layer else self.name


@attrs.frozen
class Parameter:
    """One tensor of a model's state."""

    shape: tuple[int, ...]
    dtype: str
    uses: tuple[Use, ...]
    """The first gives the parameter its path."""
    trainable: bool = True
    head: tuple[int, int] | None = None
    """If it belongs to attention: the dimension that runs through the heads' elements, and a head's size."""

    @property
    def path(self) -> str:
        return self.uses[0].path
