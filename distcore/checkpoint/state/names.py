"""What the names of standard layers' tensors have in common between frameworks."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from distcore.backend.checkpoints import Dims, window
from distcore.checkpoint.store.values import join
from distcore.errors import ArgumentError
from distcore.parameters import neutral_name, use_by_name

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None
Patterns: TypeAlias = bool | str | Iterable[str]

_COLLECTIONS = ("params", "batch_stats")
"""Linen sorts a model's tensors into these."""
_LAYERS = dict.fromkeys(["out_proj", "attention_output"], "out")
_TENSORS = {
    **dict.fromkeys(["running_mean", "moving_mean"], "mean"),
    **dict.fromkeys(["running_var", "moving_variance"], "var"),
    **{f"{layer[0]}_proj_weight": f"{layer}.weight" for layer in ("query", "key", "value")},
}
_FUSED = re.compile(r"(.*\.)?in_proj_(weight|bias)")


def neutral(name: str) -> str:
    """Return a name as all frameworks would spell it."""
    *layers, last = neutral_name(name).split(".")
    return join(*(_LAYERS.get(x, x) for x in layers if x not in _COLLECTIONS), _TENSORS.get(last, last))


def stacked_in(name: str) -> list[str]:
    """Return the tensors that this one stacks along its first dimension, as attention does in PyTorch."""
    fused = _FUSED.fullmatch(name)
    return [f"{fused[1] or ''}{layer}.{fused[2]}" for layer in ("query", "key", "value")] if fused else []


def guess_dims(name: str, ndim: int, other: Dims | None, other_ndim: int) -> Dims | None:
    """Return what a name alone says of a tensor's dimensions, given what is known of its match.

    A ``weight`` is laid out as in PyTorch, and a ``kernel`` as in Flax.
    """
    layer, _, last = name.rpartition(".")
    is_convolution = "window0" in other if other else ndim == other_ndim
    if last in ("embedding", "embeddings") and ndim == 2:
        return "in", "out"
    if neutral_name(last) == "bias" or last == "in_proj_bias":
        return ("out",) * ndim
    if ndim < 2:
        return None
    if last in ("kernel", "w"):
        if is_convolution or ndim == 2:
            return *window(ndim - 2), "in", "out"
        heads = "in" if neutral(name).split(".")[-2:-1] == ["out"] else "out"
        return "in", *[heads] * (ndim - 2), "out"
    if last == "weight" or last.endswith("_weight"):
        use = use_by_name(layer, last, (1,) * ndim, weight_is_out_first=True)
        return ("in", "out") if use.in_dim == 0 else ("out", "in", *window(ndim - 2))
    return None


def renamer(rename: Rename) -> Callable[[str], str | None]:
    """Return a function from a saved name to the target's, or to None if it is to be left out."""
    if callable(rename):
        return rename
    if not isinstance(prefixes := {} if rename is None else rename, Mapping) or not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in prefixes.items()
    ):
        raise ArgumentError(
            f"rename is {rename!r:.100}. Give a dict from saved names or their prefixes to new ones, "
            "or a function."
        )

    def apply(name: str) -> str | None:
        parts = name.split(".")
        for count in range(len(parts), -1, -1) if prefixes else ():
            if (old := ".".join(parts[:count])) in prefixes:
                return None if prefixes[old] is None else join(prefixes[old], *parts[count:])
        return name

    return apply


def renamed(keys: Iterable[str], rename: Callable[[str], str | None]) -> dict[str, str]:
    """Return the keys that are not left out, by their new names."""
    found: dict[str, str] = {}
    for key in keys:
        if not isinstance(name := rename(key), str | None):
            raise ArgumentError(f"rename gives {name!r:.100} for {key!r}. Return a string or None.")
        if name is not None and found.setdefault(name, key) != key:
            raise ArgumentError(f"rename gives {name!r} for both {found[name]!r} and {key!r}.")
    return found


def matcher(patterns: Patterns, argument: str) -> Callable[[str], bool]:
    """Return whether a name, or a part of the state that it lies in, matches one of some globs."""
    if isinstance(patterns, bool):
        return lambda _: patterns
    globs = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not all(isinstance(glob, str) for glob in globs):
        raise ArgumentError(f"{argument} is {patterns!r:.100}. Give True, False, a glob or a list of globs.")
    return lambda name: any(fnmatch.fnmatchcase(name, f"{g}{end}") for g in globs for end in ("", ".*"))
