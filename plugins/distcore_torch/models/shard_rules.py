"""How each of PyTorch's operators runs on sharded parameters, and on tensors computed from them.

Elementwise operators, optimizers' kernels and reductions of everything run on the shards. Any other gathers
its operands, so it is right by construction, and a rank keeps its share of what the operator changed.

An ordinary operand may be this rank's own, as its rows are. So a result that depends on one is ordinary too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from distcore.errors import UnsupportedError
from distcore_torch import _private
from distcore_torch.models import shard_reductions
from distcore_torch.models.shards import Sharded, View, Whole, is_parameter_memory, shard_in, values_of
from distcore_torch.models.split import outline_of
from distcore_torch.models.stored import Stored, from_first
from distcore_torch.transport.agreement import agree

Rule = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

_ALSO_ELEMENTWISE = {
    *("_to_copy", "copy_", "fill", "fill_", "masked_fill", "masked_fill_", "zero_", "floor_divide"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}


def rule_for(operator: Any) -> Rule:
    """Return the function that runs an operator."""
    name = _private.name_of(operator)
    if _private.is_composite(operator):  # Autograd takes these apart, except in inference mode.
        return lambda func, args, kwargs: func.decompose(*args, **kwargs)
    if name in ("detach", "alias"):
        return _alias
    if torch.Tag.inplace_view in operator.tags or name in ("set_", "resize_", "resize_as_"):
        return _reshaped_in_place
    if operator.is_view:
        return _view
    if name.startswith("new_"):
        return _new
    if rule := shard_reductions.RULES.get(name):
        return functools.partial(_first_of, rule)
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")):
        return _for_each
    is_elementwise = torch.Tag.pointwise in operator.tags or name in _ALSO_ELEMENTWISE
    if is_elementwise and name != "equal" and not _is_random(operator):
        return functools.partial(_elementwise, _private.writes_first_argument(operator))
    return _on_wholes


def _first_of(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = None if "out" in kwargs else rule(func, args, kwargs)
    if result is None:
        return (_one_by_one if isinstance(args[0], list) else _on_wholes)(func, args, kwargs)
    return result


# Views and new tensors


def _alias(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    (tensor,) = args
    if type(tensor) is not Sharded:
        return _view(func, args, kwargs)
    if not torch.is_inference_mode_enabled():
        return Sharded.of(tensor.stored, tensor.shard)
    with torch.inference_mode(tensor.is_inference()):
        return Sharded.of(tensor.stored, tensor.shard)


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    base = args[0]

    def step(tensor: torch.Tensor, index: int | None = None) -> Any:
        result = func(tensor, *args[1:], **kwargs)
        return result if index is None else result[index]

    with torch.inference_mode(base.is_inference()):  # A view shares its base's version, if that has one.
        if type(base) is Whole:
            return _private.map_only(torch.Tensor, base.holding, step(base.shard))
        outlines = step(outline_of(base))
        if isinstance(outlines, torch.Tensor):
            return View.onto(base, step, outlines)
        return [View.onto(base, functools.partial(step, index=i), each) for i, each in enumerate(outlines)]


def _reshaped_in_place(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, name = args[0], _private.name_of(func)
    if not isinstance(tensor, Whole) or name.startswith(("set", "resize")):
        path = next(each for each in args if isinstance(each, Sharded)).stored.path
        raise UnsupportedError(f"{name} cannot be used with {path}, which is sharded. Use its full_tensor().")

    def step(values: torch.Tensor) -> Any:
        return func(values.detach(), *args[1:], **kwargs)

    if isinstance(tensor, View):
        tensor.steps = (*tensor.steps, step)
    else:
        tensor.shard = step(tensor.shard)
    return _private.without_torch_dispatch(func, *args, **kwargs)


def _new(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Only autograd's copy of a gradient keeps the layout. A program wants the dtype and the device."""
    tensor = args[0]
    if _private.name_of(func) == "new_empty_strided" and type(tensor) is Sharded and _is_accumulating():
        return tensor.holding(torch.empty_like(tensor.shard, dtype=kwargs.get("dtype")))
    return func(tensor.shard.new_empty(0, dtype=tensor.dtype), *args[1:], **kwargs)


# On the shards


def _elementwise(in_place: bool, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    lead = args[0] if in_place else next((each for each in args if type(each) is Sharded), None)
    if type(lead) is not Sharded or (kwargs and not _keeps_layout(lead, kwargs)):
        return _on_wholes(func, args, kwargs)
    stored, own, others = lead.stored, list(args), []
    for place, each in enumerate(args):
        if isinstance(each, torch.Tensor):
            if (shard := shard_in(stored, each)) is not None:
                own[place] = shard
            elif _fits(stored, each) and (in_place or isinstance(each, DTensor) or _is_constant(each, args)):
                others.append(place)
            else:
                return _on_wholes(func, args, kwargs)
    for place in others:
        value = values_of(args[place])
        if value is args[place]:
            (value,) = _alike(lead, [value])
        own[place] = stored.own(value) if value.ndim else value
    if "memory_format" in kwargs:
        kwargs = kwargs | {"memory_format": torch.contiguous_format}
    result = func(*own, **kwargs)
    if in_place:
        return lead
    if isinstance(result, torch.Tensor):
        return Sharded.of(stored, result.contiguous())
    return _private.map_only(torch.Tensor, lead.holding, result)


def _keeps_layout(lead: Sharded, kwargs: dict[str, Any]) -> bool:
    device = kwargs.get("device")
    stays = device is None or device.type == lead.device.type
    return stays and not any(isinstance(each, torch.Tensor) for each in kwargs.values())


def _fits(stored: Stored, tensor: torch.Tensor) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(stored.shape), strict=False)
    is_dense = tensor.layout is torch.strided
    return is_dense and tensor.ndim <= len(stored.shape) and all(a in (1, b) for a, b in sizes)


def _is_constant(tensor: torch.Tensor, args: Sequence[Any]) -> bool:
    """Whether an ordinary operand is a mere number, such as a learning rate, and no part of a graph."""
    is_recorded = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in args)
    is_gradient = _private.running_node() is not None and not _is_accumulating()
    return tensor.ndim == 0 and not is_recorded and not is_gradient


def _is_accumulating() -> bool:
    return type(_private.running_node()).__name__ == "AccumulateGrad"


def _for_each(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator on lists of tensors, of which those at one position belong together."""
    leads = args[0]
    layouts = [each.stored if type(each) is Sharded else None for each in leads]
    own: list[Any] = []
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, list | tuple) and argument and isinstance(argument[0], torch.Tensor):
            shards = list(map(_beside, layouts, argument))
            if len(argument) != len(leads) or any(shard is None for shard in shards):
                return _one_by_one(func, args, kwargs)
            own.append(shards)
        else:
            own.append(values_of(argument))
    results = func(*own[: len(args)], **dict(zip(kwargs, own[len(args) :], strict=True)))
    if _private.name_of(func).startswith("_amp_") and (stored := next(filter(None, layouts), None)):
        stored.meet("look for infinities in the gradient of")
        own[1].copy_(stored.everyone.fastest([own[1]]).all_reduce([own[1]], "max")[0])
    if results is None:
        return None
    return [
        r if stored is None else Sharded.of(stored, r) for stored, r in zip(layouts, results, strict=True)
    ]


def _beside(stored: Stored | None, tensor: torch.Tensor) -> torch.Tensor | None:
    if not isinstance(tensor, DTensor):
        return tensor if stored is None or tensor.ndim == 0 else None
    if type(tensor) is Whole and (stored is None or tensor.ndim == 0):
        return tensor.shard
    return None if stored is None else shard_in(stored, tensor)


def _one_by_one(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    count = len(args[0])
    if count == 1:
        return _on_wholes(func, args, kwargs)
    results = [
        func(
            *(a[i : i + 1] if isinstance(a, list | tuple) and len(a) == count else a for a in args), **kwargs
        )
        for i in range(count)
    ]
    return None if results[0] is None else [result for (result,) in results]


# On the wholes


def _on_wholes(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
            gathered[id(leaf.shard)] = leaf.stored.whole(leaf.shard)
        base = gathered[id(leaf.shard)]
        return leaf.within(base) if isinstance(leaf, View) else base

    values = list(map(whole, leaves))
    if targets:
        read = [i for i in ordinary if not any(leaves[i] is each for each in written)]
        for i, value in zip(
            read, _alike(next(iter(targets.values())), [leaves[i] for i in read]), strict=True
        ):
            values[i] = value
    own_args, own_kwargs = rebuild(values)
    result = func(*own_args, **own_kwargs)
    for key, target in targets.items():
        changed = _drawn(target.stored, gathered[key]) if _is_random(func) else gathered[key]
        if changed is not target.shard:
            target.shard.copy_(target.stored.own(changed))
    given = {id(value): leaf for value, leaf in zip(values, leaves, strict=True)}

    def finish(tensor: torch.Tensor) -> torch.Tensor:
        if written and id(tensor) in given:
            return given[id(tensor)]
        if ordinary or tensor.layout is not torch.strided or tensor.device != first.device:
            return tensor
        return Whole.of(first.stored, _drawn(first.stored, tensor) if _is_random(func) else tensor)

    return _private.map_only(torch.Tensor, finish, result)


def _is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def _drawn(stored: Stored, values: torch.Tensor) -> torch.Tensor:
    """All ranks draw the whole, so that their generators move as one device's would. Rank 0's counts."""
    stored.meet("draw random numbers for")
    return from_first(stored.everyone, [values])[0]


def _alike(target: Sharded, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return ordinary tensors that are about to be written to shards, as rank 0 has them."""
    if not any(each.ndim for each in operands):
        return operands
    stored = target.stored
    stored.meet(f"write {' and '.join(str(math.prod(each.shape)) for each in operands)} values to")
    firsts = from_first(stored.everyone, operands)
    if not is_parameter_memory(target.shard):
        same = all(((a == b.to_dense()) | (a != a)).all() for a, b in zip(firsts, operands, strict=True))
        if agree(stored.everyone, f"compare what is written to {stored.path}", "", [not same])[0]:
            raise UnsupportedError(
                f"The ranks write different values to a tensor that is sharded like {stored.path}, so each "
                "would keep only a piece of its own. Start from that parameter's full_tensor()."
            )
    return firsts
