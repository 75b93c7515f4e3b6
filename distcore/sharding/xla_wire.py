"""The protobuf encoding of XLA's ``OpSharding`` message, whose placement fields are all integers.

The protobuf package would need XLA's generated classes, which only come with a framework.
"""

from collections.abc import Mapping, Sequence

from distcore.errors import ShardingError
from distcore.sharding.mesh import MAX_DEVICES

MAX_BYTES = 8 * MAX_DEVICES

FIELDS = {
    1: "type",
    3: "tile_assignment_dimensions",
    4: "tile_assignment_devices",
    6: "replicate_on_last_tile_dim",
    8: "last_tile_dims",
    9: "iota_reshape_dims",
    10: "iota_transpose_perm",
}
IGNORED = {2: "tile_shape", 7: "metadata", 11: "is_shard_group", 12: "shard_group_id", 13: "shard_group_type"}
"""Fields that say nothing about placement."""
REFUSED = {5: "tuple_shardings", 14: "named_sharding"}
"""Fields that carry a placement of their own, so that skipping them would give a wrong answer."""

_SINGULAR = (1, 6)
_VARINT, _DELIMITED = 0, 2

Fields = dict[str, int | list[int]]


def encode(fields: Mapping[str, int | Sequence[int]]) -> bytes:
    """Serialize fields of non-negative integers as protobuf does, leaving out zeros and empty lists."""
    message = bytearray()
    for number, name in FIELDS.items():
        value = fields.get(name)
        if not value:
            continue
        if isinstance(value, int):
            message += _varint(number << 3 | _VARINT) + _varint(value)
        else:
            packed = b"".join(map(_varint, value))
            message += _varint(number << 3 | _DELIMITED) + _varint(len(packed)) + packed
    return bytes(message)


def decode(data: bytes) -> Fields:
    """Return the placement fields that ``data`` sets, by name."""
    if len(data) > MAX_BYTES:
        raise _invalid(f"it has {len(data)} bytes, and the limit is {MAX_BYTES}")
    found: dict[int, list[int]] = {}
    at = 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        number, encoding = tag >> 3, tag & 7
        if number in REFUSED:
            raise unsupported_field(REFUSED[number])
        if number not in FIELDS and number not in IGNORED:
            raise _invalid(f"it has a field number {number}")
        if encoding != _VARINT and (encoding != _DELIMITED or number in _SINGULAR):
            raise _invalid(f"field {number} has wire type {encoding}")
        value, at = _read_varint(data, at)
        if encoding == _VARINT:
            found.setdefault(number, []).append(value)
            continue
        if value > len(data) - at:
            raise _invalid(f"field {number} claims {value} bytes, but only {len(data) - at} follow")
        if number in FIELDS:
            found.setdefault(number, []).extend(_read_packed(data[at : at + value]))
        at += value
    return {
        name: found[number][-1] if number in _SINGULAR else found[number]
        for number, name in FIELDS.items()
        if number in found
    }


def unsupported_field(name: str) -> ShardingError:
    """Return the error for one of the ``REFUSED`` fields."""
    return ShardingError(f"This OpSharding uses {name}. Pass the tile-based sharding of a single tensor.")


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number that starts at ``at``, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise _invalid("a number is cut short or is longer than 10 bytes")


def _read_packed(data: bytes) -> list[int]:
    values: list[int] = []
    at = 0
    while at < len(data):
        if len(values) == MAX_DEVICES:
            raise _invalid(f"a list has more than {MAX_DEVICES} entries")
        value, at = _read_varint(data, at)
        values.append(value)
    return values


def _invalid(reason: str) -> ShardingError:
    return ShardingError(f"This is not a serialized OpSharding: {reason}.")
