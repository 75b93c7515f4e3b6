"""The parts of a plan, checked and in one form."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import attrs

from distcore.errors import PlanError, ShardingError, offer
from distcore.reading import brief
from distcore.sharding.checks import MAX_DIMS, as_int
from distcore.sharding.mesh import MAX_AXES, MAX_DEVICES

UNSPLIT = "-"
SETTINGS = ("version", "fsdp", "batch")
"""The keys of a plan file that belong to no table."""
MAX_RULES = 10_000
MAX_NAME = 1024
_RULE_KEYS = ("in", "out", "head_size")

AxisNames = tuple[str, ...]


@attrs.frozen
class Rule:
    """How to split what a pattern matches: by `dims` if it has them, or else by `inputs` and `outputs`."""

    pattern: str
    inputs: AxisNames = ()
    outputs: AxisNames = ()
    head_size: int | None = None
    dims: tuple[AxisNames, ...] | None = None

    @property
    def axes(self) -> AxisNames:
        """Every axis that the rule uses."""
        return (*self.inputs, *self.outputs, *(axis for axes in self.dims or () for axis in axes))

    def as_written(self) -> dict[str, Any] | list[Any]:
        """Return the value that a plan gives for this rule."""
        if self.dims is not None:
            return [written_axes(axes) or UNSPLIT for axes in self.dims]
        values = (written_axes(self.inputs), written_axes(self.outputs), self.head_size)
        return {key: value for key, value in zip(_RULE_KEYS, values, strict=True) if value}


def written_axes(axes: AxisNames) -> str | list[str]:
    """Return axes as a plan gives them: a lone one needs no list."""
    return axes[0] if len(axes) == 1 else list(axes)


@contextlib.contextmanager
def blaming(place: str | None) -> Iterator[None]:
    """Raise any sharding error as a `PlanError` that begins with the file, key or rule at fault."""
    try:
        yield
    except ShardingError as error:
        raise PlanError(f"{place}: {error}" if place else str(error)) from None


def misplaced(key: str) -> str:
    """Return the remedy for a setting that was written inside a table."""
    return f"In TOML, a key below a [table] header belongs to that table. Move {key} to the top of the file."


def checked_mesh(mesh: Any) -> dict[str, int]:
    """Return the size of each axis, of which one may be -1."""
    if not isinstance(mesh, Mapping) or not 1 <= len(mesh) <= MAX_AXES:
        raise PlanError(f"Give a table of 1 to {MAX_AXES} axes, such as data = -1, not {brief(mesh)}.")
    sizes = {}
    for name, size in mesh.items():
        _check_name(name, "The name of an axis")
        if name == UNSPLIT:
            raise PlanError(f"No axis can be named {UNSPLIT!r}, which means unsplit. Choose another name.")
        # Axes may be named fsdp and batch, but then they have a size.
        if name == "version" or (name in SETTINGS and isinstance(size, str | list)):
            raise PlanError(f"{name} = {brief(size)} is not an axis. {misplaced(name)}")
        sizes[name] = size = as_int(size, f"The size of axis {name!r}")
        if size < 1 and size != -1:
            raise PlanError(f"Axis {name!r} has size {size}. Use 1 or more, or -1 for the remaining devices.")
    if len(rest := [name for name, size in sizes.items() if size == -1]) > 1:
        raise PlanError(f"Only one axis may have size -1, but {' and '.join(map(repr, rest))} do.")
    if abs(math.prod(sizes.values())) > MAX_DEVICES:
        raise PlanError(f"A mesh has at most {MAX_DEVICES} devices, but {brief(sizes)} has more.")
    return sizes


def checked_axes(value: Any, known: Collection[str]) -> AxisNames:
    """Return an axis, or a list of axes, as a tuple."""
    axes = tuple(value) if isinstance(value, list | tuple) else (value,)
    for axis in axes:
        if not isinstance(axis, str):
            raise PlanError(f"{brief(axis)} is not the name of an axis. Use one of: {', '.join(known)}.")
        if axis not in known:
            raise PlanError(f"The mesh has no axis {brief(axis)}. {offer(axis, known)}")
    _check_distinct(axes)
    return axes


def checked_rules(rules: Any, known: Collection[str]) -> tuple[Rule, ...]:
    """Return the rules in order, given the names of the mesh's axes."""
    if not isinstance(rules, Mapping) or len(rules) > MAX_RULES:
        raise PlanError(f"rules: Give a table of at most {MAX_RULES} patterns, not {brief(rules)}.")
    checked = []
    for pattern, value in rules.items():
        with blaming(f"rule {brief(pattern)}"):
            _check_name(pattern, "A pattern")
            checked.append(_rule(pattern, value, known))
            _check_distinct(checked[-1].axes)
    return tuple(checked)


def _rule(pattern: str, value: Any, known: Collection[str]) -> Rule:
    if isinstance(value, Mapping):
        return _feature_rule(pattern, value, known)
    if isinstance(value, list | tuple) and len(value) <= MAX_DIMS:
        dims = (() if entry in (UNSPLIT, None) else checked_axes(entry, known) for entry in value)
        return Rule(pattern, dims=tuple(dims))
    if pattern in SETTINGS:
        raise PlanError(f"{pattern} = {brief(value)} is not a rule. {misplaced(pattern)}")
    raise PlanError(
        'A rule is a table such as { out = "model" }, or a list with one entry per dimension such as '
        f'["model", "-"], not {brief(value)}.'
    )


def _feature_rule(pattern: str, table: Mapping[Any, Any], known: Collection[str]) -> Rule:
    for key, value in table.items():
        is_list = isinstance(value, list)
        if key in SETTINGS:
            raise PlanError(f"{key} is not a key of a rule. {misplaced(key)}")
        if isinstance(value, Mapping) or (is_list and (UNSPLIT in value or key in ("weight", "bias"))):
            raise PlanError(
                "TOML reads a dotted key as tables within tables. Put the whole pattern in quotes: "
                f"{_dotted(pattern, key, value)!r} = ..."
            )
        if key not in _RULE_KEYS:
            quotes = " If it is part of the pattern, put the whole pattern in quotes." if is_list else ""
            raise PlanError(f"Unknown key {brief(key)}. {offer(key, _RULE_KEYS)}{quotes}")
        if key != "head_size" and value in (UNSPLIT, [], ()):
            raise PlanError(f"{key} names no axis. Leave it out; the rule {{}} splits nothing.")
    inputs, outputs = (checked_axes(table.get(key, ()), known) for key in ("in", "out"))
    if "head_size" not in table:
        return Rule(pattern, inputs, outputs)
    if not inputs and not outputs:
        raise PlanError("head_size describes a split, but the rule has none. Add in or out.")
    return Rule(pattern, inputs, outputs, as_int(table["head_size"], "head_size", 1))


def _dotted(pattern: str, key: Any, value: Any) -> str:
    """Return the pattern that an unquoted dotted key was meant to be."""
    parts = [pattern, str(key)]
    while isinstance(value, Mapping) and value and len(parts) < MAX_DIMS:
        key, value = next(iter(value.items()))
        if key in _RULE_KEYS and not isinstance(value, Mapping):
            break
        parts.append(str(key))
    return ".".join(parts)


def _check_name(name: Any, what: str) -> None:
    if not (isinstance(name, str) and 1 <= len(name) <= MAX_NAME and name.isprintable()):
        raise PlanError(f"{what} is a string of 1 to {MAX_NAME} printable characters, not {brief(name)}.")


def _check_distinct(axes: AxisNames) -> None:
    if len(set(axes)) < len(axes):
        raise PlanError(f"Axis {max(set(axes), key=axes.count)!r} is used twice. Use each axis once.")
