"""How each of PyTorch's operators runs on sharded parameters, and on tensors computed from them.

Elementwise operators, optimizers' kernels and reductions of everything run on the shards. Any other gathers
its operands, so it is right by construction.

An ordinary operand may be this rank's own, as its rows are. So a result that depends on one is ordinary too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from distcore import UnsupportedError
from distcore.allreduce import Reduction
from distcore_torch import _private
from distcore_torch._private import outline_of
from distcore_torch.models.gradients import mean_gradient
from distcore_torch.models.shard_gathering import REDUCTIONS, alike, is_random, on_wholes
from distcore_torch.models.sharded_parameter import ParameterLayout
from distcore_torch.models.sharded_tensor import Sharded, View, Whole, shard_in, values_of

Rule = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

_MEAN = Reduction("mean")
_ALSO_ELEMENTWISE = {
    *("_to_copy", "copy_", "fill", "fill_", "masked_fill", "masked_fill_", "zero_", "floor_divide"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}


@functools.cache
def _rule_for(operator: Any) -> Rule:
    """Return the function that runs an operator."""
    name = _private.name_of(operator)
    if _private.is_composite(operator):  # Autograd takes these apart, except in inference mode.
        return lambda func, args, kwargs: func.decompose(*args, **kwargs)
    if operator.namespace == "c10d":
        return _collective
    if name in ("detach", "alias"):
        return _alias
    if torch.Tag.inplace_view in operator.tags or name in ("set_", "resize_", "resize_as_"):
        return _reshaped_in_place
    if operator.is_view:
        return _view
    if name.startswith("new_"):
        return _new
    if rule := REDUCTIONS.get(name):
        return functools.partial(_first_of, rule)
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")):
        return _for_each
    is_elementwise = torch.Tag.pointwise in operator.tags or name in _ALSO_ELEMENTWISE
    if is_elementwise and name != "equal" and not is_random(operator):
        return functools.partial(_elementwise, name.endswith("_"))
    return on_wholes


def _first_of(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = None if "out" in kwargs else rule(func, args, kwargs)
    if result is None:
        return (_one_by_one if isinstance(args[0], list) else on_wholes)(func, args, kwargs)
    return result


def _collective(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    path = next(each for each in _private.flatten(tuple(args))[0] if isinstance(each, Sharded)).stored.path
    raise UnsupportedError(
        f"torch.distributed cannot send a tensor that comes from {path}, which is sharded. Its values are "
        "those of the whole model on every rank already, so drop the call."
    )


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
    if name == "set_" and isinstance(tensor, Sharded) and len(args) == 2 and torch.is_tensor(args[1]):
        tensor.assign(args[1])
        return tensor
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
    """``new_zeros`` and the like give ordinary tensors, except when autograd copies a gradient."""
    tensor = args[0]
    if _private.name_of(func) == "new_empty_strided" and type(tensor) is Sharded and _is_accumulating():
        return tensor.holding(torch.empty_like(tensor.shard, dtype=kwargs.get("dtype")))
    return func(tensor.shard.new_empty(0, dtype=tensor.dtype), *args[1:], **kwargs)


# On the shards


def _elementwise(in_place: bool, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    lead = args[0] if in_place else next((each for each in args if type(each) is Sharded), None)
    if type(lead) is not Sharded or (kwargs and not _keeps_layout(lead, kwargs)):
        return on_wholes(func, args, kwargs)
    stored, own, others = lead.stored, list(args), []
    for place, each in enumerate(args):
        if isinstance(each, torch.Tensor):
            if (shard := shard_in(stored, each)) is not None:
                own[place] = shard
            elif _fits(stored, each) and (in_place or isinstance(each, DTensor) or _is_constant(each, args)):
                others.append(place)
            elif _fits(stored, each) and lead.is_floating_point() and _is_own_gradient(each):
                distinct = each[tuple(slice(None if step else 1) for step in each.stride())]
                own[place] = stored.own(mean_gradient(stored.batch, _MEAN, stored.path, distinct))
            else:
                return on_wholes(func, args, kwargs)
    for place in others:
        value = values_of(args[place])
        if value is args[place]:
            (value,) = alike(lead, [value])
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


def _fits(stored: ParameterLayout, tensor: torch.Tensor) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(stored.shape), strict=False)
    is_dense = tensor.layout is torch.strided
    return is_dense and tensor.ndim <= len(stored.shape) and all(a in (1, b) for a, b in sizes)


def _is_constant(tensor: torch.Tensor, args: Sequence[Any]) -> bool:
    """Whether an ordinary operand is a mere number, such as a learning rate, and no part of a graph."""
    is_recorded = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in args)
    is_gradient = _private.running_node() is not None and not _is_accumulating()
    return tensor.ndim == 0 and not is_recorded and not is_gradient


def _is_own_gradient(tensor: torch.Tensor) -> bool:
    """Whether an ordinary operand is a gradient on its way back to the sharded operand, and to no other.

    Averaging it now keeps the gradient of a penalty sharded.
    """
    node = _private.running_node()
    if node is None or torch.is_grad_enabled() or not tensor.is_floating_point():
        return False
    return (
        not isinstance(node, torch.autograd.function.BackwardCFunction) and len(set(node.next_functions)) == 1
    )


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
        stored.require_all_ranks("look for infinities in the gradient of")
        with stored.everyone.routine():
            own[1].copy_(stored.everyone.fastest([own[1]]).all_reduce([own[1]], "max")[0])
    if results is None:
        return None
    return [
        r if stored is None else Sharded.of(stored, r) for stored, r in zip(layouts, results, strict=True)
    ]


def _beside(stored: ParameterLayout | None, tensor: torch.Tensor) -> torch.Tensor | None:
    if not isinstance(tensor, DTensor):
        return tensor if stored is None or tensor.ndim == 0 else None
    if type(tensor) is Whole and (stored is None or tensor.ndim == 0):
        return tensor.shard
    return None if stored is None else shard_in(stored, tensor)


def _one_by_one(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    count = len(args[0])
    if count == 1:
        return on_wholes(func, args, kwargs)
    results = [
        func(
            *(a[i : i + 1] if isinstance(a, list | tuple) and len(a) == count else a for a in args), **kwargs
        )
        for i in range(count)
    ]
    return None if results[0] is None else [result for (result,) in results]


Sharded.rule_for = staticmethod(_rule_for)
