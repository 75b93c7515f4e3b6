"""Sums, norms and extremes of a whole sharded tensor, for which the ranks exchange only their own terms.

A rule takes an operator and its arguments, and returns None if it does not apply.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from distcore_torch import _private
from distcore_torch.models.sharded_tensor import Sharded, Whole


def _has_terms(tensor: Any) -> bool:
    """Whether every rank can reduce its shard. An empty one has no largest element."""
    return type(tensor) is Sharded and not any(cut.leaves_out_a_peer for cut in tensor.stored.cuts.values())


def _terms(tensor: Sharded, own: torch.Tensor) -> torch.Tensor:
    if tensor.stored.cuts:
        tensor.stored.require_all_ranks("reduce")
    return tensor.stored.terms(own)


def _twice(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Whole | None:
    """For an operator that can also combine its own results."""
    if len(args) > 1 or not _has_terms(tensor := args[0]):
        return None
    return Whole.of(tensor.stored, func(_terms(tensor, func(tensor.shard, **kwargs)), **kwargs))


def _mean(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Whole | None:
    if len(args) > 1 or not _has_terms(tensor := args[0]):
        return None
    own = func(tensor.shard, **kwargs) * (tensor.shard.numel() / tensor.numel())
    return Whole.of(tensor.stored, _terms(tensor, own).sum())


def _joined_norms(terms: torch.Tensor, order: float) -> torch.Tensor:
    return torch.linalg.vector_norm(terms, order, 0) if order else terms.sum(0)


def _norm(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Whole | None:
    if len(args) > 2 or not _has_terms(tensor := args[0]):
        return None
    terms = _terms(tensor, func(tensor.shard, *args[1:], **kwargs))
    return Whole.of(tensor.stored, _joined_norms(terms, args[1] if len(args) > 1 else 2))


def _norms(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Tensors that the same ranks share need one exchange between them."""
    tensors, order = args[0], args[1] if len(args) > 1 else 2
    results: list[Any] = [None] * len(tensors)
    groups = defaultdict(list)
    for place, tensor in enumerate(tensors):
        if _has_terms(tensor):
            groups[tensor.dtype, *(id(cut.peers) for cut in tensor.stored.cuts.values())].append(place)
        else:
            dtype = args[2] if len(args) > 2 else kwargs.get("dtype")
            results[place] = torch.linalg.vector_norm(tensor, order, dtype=dtype)
    for places in groups.values():
        own = torch.stack(func([tensors[place].shard for place in places], *args[1:], **kwargs))
        for place, norm in zip(places, _joined_norms(_terms(tensors[places[0]], own), order), strict=True):
            results[place] = Whole.of(tensors[place].stored, norm.clone())
    return results


def _item(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func(args[0].values_here())


def _gathered(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """For operators on lists that are not elementwise."""


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sum", "max", "min", "amax", "amin", "any", "all", "prod"), _twice),
    **dict.fromkeys(("_foreach_max", "_foreach_powsum", "_foreach_mm"), _gathered),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "_foreach_norm": _norms,
    _private.ITEM: _item,
}
"""By the operator's name."""
