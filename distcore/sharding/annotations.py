"""What split, replicate, mesh_split and reshape_dim do to a tensor, worked out from its shape alone.

A size of ``None`` in a shape is one that is not known yet, as in traced code. A result of ``None`` means
that the tensor is left untouched.
"""

from collections.abc import Sequence

from distcore.errors import ShardingError
from distcore.reading import brief
from distcore.sharding.checks import as_dim, as_int, as_ints
from distcore.sharding.mesh import Axes, Mesh
from distcore.sharding.scopes import current_mesh
from distcore.sharding.spec import ShardingSpec

PartialShape = Sequence[int | None]


def replicate_spec(shape: PartialShape, mesh: Mesh | None = None) -> ShardingSpec:
    """Return the spec that puts the whole tensor on every device of ``mesh``, or of the default mesh."""
    mesh = current_mesh() if mesh is None else mesh
    if mesh is None:
        raise ShardingError("Replicating needs a mesh. Pass one, or enter default_mesh(mesh).")
    return ShardingSpec.replicated(mesh, len(shape))


def split_spec(
    shape: PartialShape, dim: int, num_devices: int | None, *, input_shape: PartialShape | None = None
) -> ShardingSpec | None:
    """Return the spec that splits ``dim`` over devices 0 to ``num_devices - 1``, on an axis named ``split``.

    The dimension must have an element for every device. If given, ``input_shape`` is checked instead of
    ``shape``.
    """
    if num_devices is None or as_int(num_devices, "num_devices") <= 1:
        return None
    checked = tuple(shape if input_shape is None else input_shape)
    if len(checked) != len(shape):
        raise ShardingError(f"input_shape {checked} must have as many dimensions as {tuple(shape)}.")
    dim = as_dim(dim, len(shape), f"a tensor of shape {tuple(shape)}")
    size = checked[dim]
    if size is not None and size < num_devices:
        raise ShardingError(
            f"Dimension {dim} of a tensor of shape {checked} has {size} elements, too few for {num_devices} "
            "devices. Use fewer devices, or mesh_split, which allows empty shards."
        )
    entries = ["split" if position == dim else None for position in range(len(shape))]
    return ShardingSpec(Mesh({"split": num_devices}), entries)


def mesh_split_spec(
    shape: PartialShape,
    mesh: Mesh | None,
    mapping: Sequence[Axes | None] | None,
    *,
    unspecified_dims: Sequence[int] | None = None,
    use_sharding_op: bool = True,
    current: ShardingSpec | None = None,
) -> ShardingSpec | None:
    """Return the spec for a split-dims mapping, or ``None`` if there is no mesh or nothing to split.

    ``shape`` and ``unspecified_dims`` count the dimensions that ``dim_prefix`` scopes supply. An unspecified
    dimension may be split further than the mapping says: it keeps the split that it has under ``current``,
    the tensor's current spec, wherever that fits with the mapping.
    """
    if mesh is None or mapping is None:
        return None
    name = f"A tensor of shape {tuple(shape)}"
    spec = ShardingSpec.from_mapping(mesh, mapping).with_ndim(len(shape), name=name)
    free = check_unspecified_dims(shape, unspecified_dims, use_sharding_op=use_sharding_op)
    if spec.is_replicated:
        return None
    if current is None or current.mesh != mesh:
        return spec
    entries = list(spec.dims)
    for dim in free:
        asked, held = spec.axes_of(dim), current.axes_of(dim)
        if held[: len(asked)] == asked and set(held[len(asked) :]).isdisjoint(spec.used_axes):
            entries[dim] = held
    return ShardingSpec(mesh, entries)


def reshape_dim_shape(shape: PartialShape, dim: int, segments: int | None) -> tuple[int | None, ...] | None:
    """Return ``shape`` with the size s at ``dim`` replaced by ``segments, s / segments``."""
    if segments is None:
        return None
    shape = tuple(shape)
    dim = as_dim(dim, len(shape), f"a tensor of shape {shape}")
    segments, size = as_int(segments, "The number of segments", 1), shape[dim]
    if size is not None and size % segments:
        raise ShardingError(
            f"Dimension {dim} of a tensor of shape {shape} has {size} elements, which do not make {segments} "
            f"equal segments. Use a divisor of {size}."
        )
    return (*shape[:dim], segments, None if size is None else size // segments, *shape[dim + 1 :])


def check_unspecified_dims(
    shape: PartialShape, dims: Sequence[int] | None, *, use_sharding_op: bool = True
) -> tuple[int, ...]:
    """Return the positions, counted from 0, of the dimensions that a compiler may split further."""
    owner = f"a tensor of shape {tuple(shape)}"
    given = () if dims is None else as_ints(dims, "unspecified_dims")
    positions = tuple(as_dim(dim, len(shape), owner) for dim in given)
    if len(set(positions)) < len(positions):
        raise ShardingError(f"unspecified_dims {brief(dims)} names a dimension twice. List each once.")
    if positions and not use_sharding_op:
        raise ShardingError("unspecified_dims needs use_sharding_op=True: a variable has one fixed layout.")
    return positions
