"""The functions of layers, whose weights every rank has whole."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distcore_torch.rows import batch_norm
from distcore_torch.rows.aligning import leader, on_parts, own, results, run, whole_of
from distcore_torch.rows.calls import Rule, argument, by_name, map_nested, rule
from distcore_torch.rows.ownership import merged
from distcore_torch.rows.rules.elementwise import broadcasting
from distcore_torch.rows.scope import mixes_rows, now
from distcore_torch.rows.tensor import Rows


def leading(mixed: int | None, inputs: int = 1) -> Rule:
    """Return the rule for a layer that keeps its input's first dimensions.

    Args:
        mixed: How many last dimensions it mixes. None stands for all but the first.
        inputs: How many of its first arguments have rows.
    """

    def layer(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        lead = leader(args[:inputs]) if inputs > 1 else args[0] if args else None
        if type(lead) is not Rows:
            return NotImplemented
        if lead.row_dim >= (min(1, lead.ndim - 1) if mixed is None else lead.ndim - mixed):
            return NotImplemented
        given = args[:inputs]
        result = on_parts(
            func, args, kwargs, lead, lambda t: lead.row_dim if any(t is g for g in given) else -1
        )
        return results(result, lead, lead.row_dim, args)

    return layer


_POOLS = """
    avg_pool{0}d max_pool{0}d max_pool{0}d_with_indices lp_pool{0}d adaptive_avg_pool{0}d
    adaptive_max_pool{0}d adaptive_max_pool{0}d_with_indices
"""
_MATRICES = "inverse det logdet slogdet cholesky inv eigh eigvalsh qr svd svdvals matrix_exp"
_BY_EXAMPLE = "interpolate group_norm local_response_norm prelu channel_shuffle feature_alpha_dropout"

for _n in (1, 2, 3):
    rule(f"conv{_n}d conv_transpose{_n}d dropout{_n}d", functional)(leading(_n + 1))
    rule(_POOLS.format(_n), functional)(leading(_n))
    rule(f"max_unpool{_n}d", functional)(leading(_n, inputs=2))
rule(_BY_EXAMPLE, functional)(leading(None))
rule("pixel_shuffle pixel_unshuffle unfold", functional)(leading(3))
rule("fold", functional)(leading(2))
rule("grid_sample", functional)(leading(None, inputs=2))
rule("bilinear", functional)(leading(1, inputs=2))
rule("stft diag_embed", torch, Tensor)(leading(1))
rule(_MATRICES, torch, Tensor, torch.linalg)(leading(2))


@rule("pairwise_distance", functional)
def _pairwise_distance(func: Any, left: Tensor, right: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return leading(1, inputs=2)(func, *torch.broadcast_tensors(left, right), *args, **kwargs)


@rule("layer_norm rms_norm", functional, torch)
def _layer_norm(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return leading(len(argument(args, kwargs, 1, "normalized_shape")))(func, *args, **kwargs)


@rule("pad", functional)
def _pad(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    amounts = list(argument(args, kwargs, 0, "pad"))
    if type(x) is not Rows or any(amounts[2 * (x.ndim - 1 - x.row_dim) :][:2]):
        return NotImplemented
    return x.like(func(x.part, *args, **kwargs))


@rule("embedding embedding_bag", functional)
def _embedding(func: Any, indices: Any, weight: Any, /, **kwargs: Any) -> Any:
    if kwargs.get("max_norm") is not None or kwargs.get("scale_grad_by_freq"):
        return NotImplemented
    if func is functional.embedding:
        return leading(0)(func, indices, weight, **kwargs)
    if indices.ndim != 2 or type(indices) is not Rows or indices.row_dim:
        return NotImplemented
    kwargs["per_sample_weights"] = own(kwargs.get("per_sample_weights"), 0, indices.owners)
    return indices.like(func(indices.part, whole_of(weight, indices.owners), **kwargs))


@rule("instance_norm", functional)
def _instance_norm(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    updates = kwargs.get("running_mean") is not None and kwargs.get("use_input_stats")
    return NotImplemented if updates else leading(None)(func, *args, **kwargs)


@rule("batch_norm", functional)
def _batch_norm(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("training"):
        return leading(None)(func, x, *args, **kwargs)
    if type(x) is not Rows or x.row_dim or x.owners.size < 2:
        return NotImplemented
    owners = x.owners
    # Given this rank's rows, a distributed layer does the same by itself, but knows of no padding.
    if owners.has_padding or now.watch is None or not batch_norm.is_layer(now.watch.module):
        mixes_rows()
    real = torch.from_numpy(owners.real()).to(x.device) if owners.has_padding else None
    args, kwargs = map_nested(lambda value: whole_of(value, owners), (args, kwargs))
    return x.like(batch_norm.normalize(owners.group.total, real, x.part, *args, **kwargs))


@rule("scaled_dot_product_attention", functional)
def _attention(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return broadcasting(func, *args, mixed=3 if kwargs.get("enable_gqa") else 2, **kwargs)


@rule("multi_head_attention_forward", functional)
def _multi_head_attention(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = by_name(func, args, kwargs)
    lead = leader(args[:3])
    if lead is None or (lead.ndim, lead.row_dim) != (3, 1) or 0 in lead.owners.counts:
        return NotImplemented
    if given.get("static_k") is not None or given.get("static_v") is not None:
        return NotImplemented
    owners, mask = lead.owners, given.pop("attn_mask", None)
    places = {"query": 1, "key": 1, "value": 1, "key_padding_mask": 0}
    seen: dict[int, Any] = {}  # The function takes a quicker path if these are one tensor.
    for name, value in given.items():
        if isinstance(value, Tensor):
            given[name] = seen[id(value)] = (
                seen[id(value)] if id(value) in seen else own(value, places.get(name, -1), owners)
            )
    by_head = merged(owners, 1, given["num_heads"])
    given["attn_mask"] = own(mask, 0 if mask is not None and mask.ndim == 3 else -1, by_head)
    output, weights = run(func, tuple(given.pop(name) for name in list(given)[: len(args)]), given, owners)
    return lead.like(output), None if weights is None else lead.like(weights, 0)


@rule("lstm gru rnn_tanh rnn_relu", torch)
def _recurrent(func: Any, x: Any, state: Any, weights: Any, /, *settings: Any) -> Any:
    is_packed = not isinstance(settings[0], bool)
    if is_packed or type(x) is not Rows or x.row_dim != (0 if settings[-1] else 1) or 0 in x.owners.counts:
        return NotImplemented
    state = map_nested(lambda each: own(each, 1, x.owners).contiguous(), state)
    weights = [whole_of(weight, x.owners) for weight in weights]
    output, *states = run(func, (x.part, state, weights, *settings), {}, x.owners)
    return x.like(output), *(x.like(each, 1) for each in states)


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", torch)
def _cell(func: Any, x: Any, state: Any, /, *weights: Any) -> Any:
    lead = leader((x, state))
    if lead is None or lead.row_dim:
        return NotImplemented
    x, state = map_nested(lambda each: own(each, 0, lead.owners), (x, state))
    return results(func(x, state, *(whole_of(weight, lead.owners) for weight in weights)), lead, 0)


@rule("_grouped_mm grouped_mm", torch, functional)
def _grouped_product(func: Any, x: Any, weights: Tensor, /, *, offs: Any = None, **kwargs: Any) -> Any:
    """Tokens sorted by expert meet each expert's weights."""
    if type(x) is not Rows or (x.ndim, x.row_dim, weights.ndim) != (2, 0, 3) or offs is None:
        return NotImplemented
    mixes_rows()
    positions = torch.from_numpy(x.owners.positions()).to(x.device)
    ends = torch.searchsorted(positions, whole_of(offs, x.owners).long()).to(offs.dtype)
    kwargs = map_nested(lambda value: whole_of(value, x.owners), kwargs)
    return x.like(func(x.part, whole_of(weights, x.owners), offs=ends, **kwargs))
