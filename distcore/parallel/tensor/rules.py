"""Reading and writing the ``[rules]`` of a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from distcore.errors import PlanError, offer
from distcore.parallel.keys import (
    UNSPLIT,
    AxisNames,
    PlanContext,
    check_distinct,
    check_name,
    error_context,
    misplaced,
    write_axes,
)
from distcore.reading import brief
from distcore.sharding.checks import MAX_DIMS, as_int

MAX_RULES = 10_000
_RULE_KEYS = ("in", "out", "head_size")


@attrs.frozen
class Rule:
    """How to split what a pattern matches: by `dims` if it has them, or else by `inputs` and `outputs`."""

    pattern: str
    inputs: AxisNames = ()
    outputs: AxisNames = ()
    head_size: int | None = None
    dims: tuple[AxisNames, ...] | None = None
    is_top_level_key: bool = False
    """Whether the pattern is also a key of the plan, which may have been written in the wrong place."""

    @property
    def axes(self) -> AxisNames:
        """Every axis that the rule uses."""
        return (*self.inputs, *self.outputs, *(axis for axes in self.dims or () for axis in axes))

    def as_written(self) -> dict[str, Any] | list[Any]:
        """Return the value that a plan gives for this rule."""
        if self.dims is not None:
            return [write_axes(axes) or UNSPLIT for axes in self.dims]
        values = (write_axes(self.inputs), write_axes(self.outputs), self.head_size)
        return {key: value for key, value in zip(_RULE_KEYS, values, strict=True) if value}


def read_rules(rules: Any, context: PlanContext) -> tuple[Rule, ...] | None:
    """Return the rules in order, if there are any."""
    if not isinstance(rules, Mapping) or len(rules) > MAX_RULES:
        raise PlanError(f"rules: Give a table of at most {MAX_RULES} patterns, not {brief(rules)}.")
    checked = []
    for pattern, value in rules.items():
        with error_context(f"rule {brief(pattern)}"):
            check_name(pattern, "A pattern")
            checked.append(_rule(pattern, value, context))
            check_distinct(checked[-1].axes)
    return tuple(checked) or None


def write_rules(rules: Sequence[Rule]) -> dict[str, Any]:
    """Undo `read_rules`."""
    return {rule.pattern: rule.as_written() for rule in rules}


def _rule(pattern: str, value: Any, context: PlanContext) -> Rule:
    if isinstance(value, Mapping):
        return _feature_rule(pattern, value, context)
    if isinstance(value, list | tuple) and len(value) <= MAX_DIMS:
        dims = (() if entry in (UNSPLIT, None) else context.read_axes(entry) for entry in value)
        return Rule(pattern, dims=tuple(dims), is_top_level_key=pattern in context.top_level)
    if pattern in context.top_level:
        raise PlanError(f"{pattern} = {brief(value)} is not a rule. {misplaced(pattern)}")
    raise PlanError(
        'A rule is a table such as { out = "model" }, or a list with one entry per dimension such as '
        f'["model", "-"], not {brief(value)}.'
    )


def _feature_rule(pattern: str, table: Mapping[Any, Any], context: PlanContext) -> Rule:
    for key, value in table.items():
        is_list = isinstance(value, list)
        if key in context.top_level:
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
    inputs, outputs = (context.read_axes(table.get(key, ())) for key in ("in", "out"))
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
