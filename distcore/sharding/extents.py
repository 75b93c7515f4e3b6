"""How a dimension is split on every backend: into shards of ceil(size / parts), the last short or empty."""

from distcore.errors import ShardingError


def shard_size(size: int, parts: int) -> int:
    """Return the length of a full shard when ``size`` elements are split into ``parts``."""
    if size < 0 or parts < 1:
        raise ShardingError(
            f"Cannot cut {size} elements into {parts} parts. Use a size of 0 or more and 1 part or more."
        )
    return -(-size // parts)


def extent(size: int, parts: int, index: int) -> tuple[int, int]:
    """Return where part ``index`` starts and stops. A part past the end is ``(size, size)``."""
    step = shard_size(size, parts)
    if not 0 <= index < parts:
        raise ShardingError(f"There is no part {index} among {parts}. Use 0 to {parts - 1}.")
    return min(index * step, size), min((index + 1) * step, size)
