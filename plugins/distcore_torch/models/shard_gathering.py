"""The operators on sharded tensors for which ranks exchange values.

Any operator can run on gathered operands, and a rank then keeps its share of what changed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from distcore import UnsupportedError
from distcore_torch import _private
from distcore_torch.models.sharded_parameter import ParameterLayout
from distcore_torch.models.sharded_tensor import Sharded, View, Whole, is_parameter_memory, values_of
from distcore_torch.rows.group import log_gather
from distcore_torch.transport.checks import on_any


def on_wholes(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator on the whole of each operand."""
    leaves, rebuild = _private.flatten((tuple(args), kwargs))
    written = _private.flatten(_private.written_arguments(func, args, kwargs))[0]
    targets = {id(t.shard): t for t in written if isinstance(t, Sharded) and type(t) is not Whole}
    first = next(each for each in leaves if isinstance(each, Sharded))
    ordinary = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and not isinstance(x, DTensor)]
    gathered: dict[int, torch.Tensor] = {}

    def whole(leaf: Any) -> Any:
        if not isinstance(leaf, Sharded) or type(leaf) is Whole:
            return values_of(leaf)
        if id(leaf.shard) not in gathered:
            _log_gather(leaf)
            gathered[id(leaf.shard)] = leaf.stored.whole(leaf.shard)
        base = gathered[id(leaf.shard)]
        return leaf.within(base) if isinstance(leaf, View) else base

    values = list(map(whole, leaves))
    if targets:
        read = [i for i in ordinary if not any(leaves[i] is each for each in written)]
        for i, value in zip(
            read, alike(next(iter(targets.values())), [leaves[i] for i in read]), strict=True
        ):
            values[i] = value
    own_args, own_kwargs = rebuild(values)
    result = func(*own_args, **own_kwargs)
    for key, target in targets.items():
        changed = _drawn(target.stored, gathered[key]) if is_random(func) else gathered[key]
        if changed is not target.shard:
            target.shard.copy_(target.stored.own(changed))
    given = {id(value): leaf for value, leaf in zip(values, leaves, strict=True)}

    def finish(tensor: torch.Tensor) -> torch.Tensor:
        if written and id(tensor) in given:
            return given[id(tensor)]
        if ordinary or tensor.layout is not torch.strided or tensor.device != first.device:
            return tensor
        return Whole.of(first.stored, _drawn(first.stored, tensor) if is_random(func) else tensor)

    return _private.map_only(torch.Tensor, finish, result)


def _log_gather(tensor: Sharded) -> None:
    stored = tensor.stored
    if stored.cuts and not stored.everyone.index:
        size = stored.shape.numel() * tensor.shard.itemsize
        reason = "cannot run on its shards. The result is right."
        log_gather(f"all of {stored.path} or of a tensor like it", size, reason)


def is_random(operator: Any) -> bool:
    """Whether an operator may draw from a generator."""
    return torch.Tag.nondeterministic_seeded in operator.tags


def _drawn(stored: ParameterLayout, values: torch.Tensor) -> torch.Tensor:
    """All ranks draw the whole, so that their generators move as one device's would. Rank 0's counts."""
    stored.require_all_ranks("draw random numbers for")
    return stored.from_rank_0([values])[0]


def alike(target: Sharded, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return ordinary tensors that are about to be written to shards, as rank 0 has them."""
    if not any(each.ndim for each in operands):
        return operands
    stored = target.stored
    stored.require_all_ranks(
        f"write {' and '.join(str(math.prod(each.shape)) for each in operands)} values to"
    )
    firsts = stored.from_rank_0(operands)
    if not is_parameter_memory(target.shard):
        same = all(((a == b.to_dense()) | (a != a)).all() for a, b in zip(firsts, operands, strict=True))
        if on_any(stored.everyone, [not same])[0]:
            raise UnsupportedError(
                f"The ranks write different values to a tensor that is sharded like {stored.path}, so each "
                "would keep only a piece of its own. Start from that parameter's full_tensor()."
            )
    return firsts


# Sums, norms and extremes of a whole tensor, for which the ranks exchange only their own terms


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


REDUCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sum", "max", "min", "amax", "amin", "any", "all", "prod"), _twice),
    **dict.fromkeys(("_foreach_max", "_foreach_powsum", "_foreach_mm"), _gathered),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "_foreach_norm": _norms,
    _private.ITEM: _item,
}
"""By the operator's name. Each takes an operator and its arguments, and returns None if it does not apply."""
