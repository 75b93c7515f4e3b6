"""Turning a plan's rules into a spec for each parameter that their patterns match."""

import difflib
import fnmatch
import functools
import math
import re
from collections import defaultdict
from collections.abc import Sequence

from distcore.errors import PlanError
from distcore.parallel.keys import AxisNames, error_context, misplaced
from distcore.parallel.tensor.rules import Rule
from distcore.parameters import Parameter, Use, neutral_name
from distcore.sharding import Mesh, ShardingSpec
from distcore.sharding.extents import shard_size

Dims = tuple[AxisNames, ...]
Place = tuple[int, int]
"""The position of a parameter in the model, and of a use among that parameter's."""


class Names:
    """Every name under which a pattern can reach a model's parameters."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._layers: dict[str, list[Place]] = defaultdict(list)
        self._paths: dict[str, list[Place]] = defaultdict(list)
        for index, parameter in enumerate(parameters):
            for position, use in enumerate(parameter.uses):
                self._layers[use.layer].append((index, position))
                for path in dict.fromkeys((use.path, neutral_name(use.path))):
                    self._paths[path].append((index, position))

    def match(self, pattern: str) -> tuple[set[Place], set[Place]]:
        """Return the uses whose layer the pattern matches, and those whose path it matches."""
        layers, paths = (
            {place for name in _matching(pattern, list(table)) for place in table[name]}
            for table in (self._layers, self._paths)
        )
        return layers, paths

    def advice(self, pattern: str) -> str:
        """Return what to do about a pattern that matches nothing."""
        names = [name for name in (*self._layers, *self._paths) if name]
        if not names:
            return "The model has no parameters."
        for guess in (f"{pattern}.*", f"*.{pattern}", pattern.removeprefix("*.")):
            if found := _matching(guess, names):
                return f"Did you mean {guess!r}, which matches {found[0]!r}?"
        # A leading star stands for any beginning, so only the ends of the names are compared.
        wanted = pattern.removeprefix("*.")
        kept = -len(wanted.split(".")) if wanted != pattern else 0
        ends = {".".join(name.split(".")[kept:])[-200:].lower(): name for name in reversed(names)}
        if "*" in wanted:  # It most likely stands for a layer's number, so the first layer speaks for all.
            ends = {re.sub(r"\b\d+\b", "*", end): name for end, name in ends.items()}
        nearest = difflib.get_close_matches(wanted[-200:].lower(), ends, n=1, cutoff=0)[0]
        return f"The nearest path is {ends[nearest]!r}. Correct the pattern or remove the rule."


def specs_by_rules(
    rules: Sequence[Rule], parameters: Sequence[Parameter], mesh: Mesh, batch_axes: AxisNames
) -> dict[str, ShardingSpec]:
    """Return each parameter's spec by its path. The first rule that matches a parameter counts."""
    names = Names(parameters)
    # A parameter that maps to None is taken by a rule that leaves it to follow its layer's weight.
    taken: dict[int, Dims | None] = {}
    for rule in rules:
        with error_context(f"rule {rule.pattern!r}"):
            for index, use in _matches(rule, parameters, names).items():
                if index not in taken:
                    taken[index] = _split(rule, parameters[index], use, mesh, batch_axes)
    ruled = {index: dims for index, dims in taken.items() if dims is not None}
    out_splits = {
        (use.layer, neutral_name(use.name)): dims[use.out_dim]
        for index, dims in ruled.items()
        for use in parameters[index].uses
        if use.out_dim is not None
    }
    spec_of = functools.cache(functools.partial(ShardingSpec, mesh))
    specs = {}
    for index, parameter in enumerate(parameters):
        dims = ruled[index] if index in ruled else _following(parameter, out_splits)
        specs[parameter.path] = spec_of(dims)
    return specs


def _matches(rule: Rule, parameters: Sequence[Parameter], names: Names) -> dict[int, Use | None]:
    """Return each matched parameter's first use that the rule can split, if it has one."""
    by_layer, by_path = names.match(rule.pattern)
    found: dict[int, Use | None] = {}
    for place in sorted(by_layer | by_path):
        index, position = place
        if found.get(index) is None:
            use = parameters[index].uses[position]
            if rule.dims is None:
                fits = (rule.inputs and use.in_dim is not None) or (rule.outputs and use.out_dim is not None)
            else:
                # A pattern that ends in a star matches a layer and all in it, but its list is for the weight.
                has_rank = place in by_path and len(parameters[index].shape) == len(rule.dims)
                fits = place not in by_layer or has_rank or neutral_name(use.name) == "weight"
            found[index] = use if fits else None
    if not found:
        advice = misplaced(rule.pattern) if rule.is_top_level_key else names.advice(rule.pattern)
        raise PlanError(f"It matches no layer and no parameter. {advice}")
    if rule.axes and not any(found.values()):
        example = parameters[next(iter(found))]
        sides = " or ".join(side for side, axes in (("input", rule.inputs), ("output", rule.outputs)) if axes)
        lack = f"has no known {sides} features" if sides else "is not its layer's weight"
        raise PlanError(
            f"It can split nothing that it matches: {example.path!r}, of shape {example.shape}, {lack}. "
            "Name the parameter itself, and give a list with one entry per dimension."
        )
    return found


def _split(rule: Rule, parameter: Parameter, use: Use | None, mesh: Mesh, gathered: AxisNames) -> Dims | None:
    """Return how a rule splits a parameter, or None if it speaks only of the layer's weight."""
    ndim, head = len(parameter.shape), parameter.head
    if use is None:
        return ((),) * ndim if rule.dims is None else None
    dims = list(((),) * ndim if rule.dims is None else rule.dims)
    if len(dims) != ndim:
        raise PlanError(
            f"Its list is for {len(dims)} dimensions, but {use.path!r} has {ndim}: its shape is "
            f'{parameter.shape}. Give one entry per dimension, with "-" for unsplit.'
        )
    for dim, axes in ((use.in_dim, rule.inputs), (use.out_dim, rule.outputs)):
        if dim is not None and axes:
            dims[dim] += axes
            if rule.head_size:
                head = (parameter.head[0] if parameter.head else dim, rule.head_size)
    if head is not None:
        dim, size = head
        _check_heads(use.path, parameter.shape[dim], size, [a for a in dims[dim] if a not in gathered], mesh)
    return tuple(dims)


def _check_heads(path: str, features: int, size: int, axes: Sequence[str], mesh: Mesh) -> None:
    parts = math.prod(mesh.axes[axis] for axis in axes)
    if parts > 1 and (shard := shard_size(features, parts)) % size:
        heads = features // size
        if features % size:
            remedy = f"Check the head size, which does not divide {features}."
        elif heads == 1:
            remedy = "Leave this dimension unsplit."
        else:
            remedy = f"Use a number of parts that divides its {heads} heads, or leave the layer unsplit."
        raise PlanError(
            f"It splits {path!r} through an attention head: {features} features in {parts} parts, over "
            f"{' and '.join(map(repr, axes))}, make shards of {shard}, but a head has {size}. {remedy}"
        )


def _following(parameter: Parameter, out_splits: dict[tuple[str, str], AxisNames]) -> Dims:
    """Return the split of a parameter that no rule names: a bias goes with its weight's output features."""
    dims: list[AxisNames] = [()] * len(parameter.shape)
    for use in parameter.uses:
        name = neutral_name(use.name)
        if use.out_dim is None or not name.endswith("bias"):
            continue
        if axes := out_splits.get((use.layer, name.removesuffix("bias") + "weight")):
            dims[use.out_dim] = axes
            break
    return tuple(dims)


def _matching(pattern: str, names: list[str]) -> list[str]:
    # Looking for the pattern's longest plain run first is several times faster than matching every name.
    run = max(re.split(r"[*?]", pattern.partition("[")[0]), key=len)
    return list(filter(re.compile(fnmatch.translate(pattern)).match, [name for name in names if run in name]))
