"""PyTorch's losses. Each rank computes those of its rows, and the ranks add up sums and counts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distcore_torch import _private
from distcore_torch.rows.aligning import leader, on_parts, own, whole_of
from distcore_torch.rows.calls import by_name, rule
from distcore_torch.rows.rules.reductions import total
from distcore_torch.rows.scope import mixes_rows
from distcore_torch.rows.tensor import Rows
from distcore_torch.rows.total import as_total


def _named(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return a loss's arguments by name, without those that choose the reduction, and that reduction."""
    given = by_name(func, args, kwargs)
    reduction = given.pop("reduction", "mean")
    legacy = given.pop("size_average", None), given.pop("reduce", None)
    return given, reduction if legacy == (None, None) else _private.legacy_reduction(*legacy)


def _reduced(losses: Rows, reduction: str) -> Tensor:
    if reduction == "batchmean":
        return losses.sum() / losses.sizes()[0]
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


@rule("cross_entropy nll_loss", functional)
def _classification(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, reduction = _named(func, args, kwargs)
    scores, target = given["input"], given["target"]
    is_soft = target.ndim == scores.ndim
    lead = scores if type(scores) is Rows else target
    if type(lead) is not Rows or scores.ndim < 2 or reduction not in ("none", "sum", "mean"):
        return NotImplemented
    dim = lead.row_dim + (lead is target and not is_soft and lead.row_dim > 0)
    if dim == 1:  # The rows are the classes, as in the transposed half of a contrastive loss.
        if scores.ndim > 2 or type(scores) is not Rows or is_soft:
            return NotImplemented
        return func(**given | {"input": scores.whole()}, reduction=reduction)
    owners, dropped = lead.owners, dim - (dim > 0)
    given["input"], target = own(scores, dim, owners), own(target, dim if is_soft else dropped, owners)
    given["target"], weight = target, whole_of(given.get("weight"), owners)
    given["weight"] = weight
    if reduction == "none":
        return lead.like(func(**given, reduction="none"), dropped)
    classes = given["input"].shape[1]
    if given["input"].dtype in (torch.float16, torch.bfloat16):
        each = func(**given, reduction="none")
        own_sum, dtype = each.sum(dtype=torch.float32), each.dtype
    else:
        own_sum = func(**given, reduction="sum")
        dtype = own_sum.dtype
    if reduction == "sum":
        return total(lead, own_sum).to(dtype)
    if is_soft:
        count = own_sum.new_full((), target.numel() // classes)
    else:
        counts = target != given.get("ignore_index", -100)
        count = (
            counts.sum() if weight is None else (weight[target * counts] * counts).sum(dtype=own_sum.dtype)
        )
    mixes_rows()
    added, count = owners.group.total(torch.stack([own_sum, count.to(own_sum.dtype)]))
    return as_total((added / count.detach()).to(dtype))


@rule(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div "
    "poisson_nll_loss soft_margin_loss hinge_embedding_loss margin_ranking_loss",
    functional,
)
def _elementwise(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, reduction = _named(func, args, kwargs)
    lead = leader(given)
    if lead is None or reduction not in ("none", "sum", "mean", "batchmean"):
        return NotImplemented
    back = lead.ndim - lead.row_dim
    each = on_parts(func, (), given | {"reduction": "none"}, lead, lambda tensor: tensor.ndim - back)
    losses = lead.like(each, each.ndim - back)
    is_weighted = func in (functional.mse_loss, functional.l1_loss) and given.get("weight") is not None
    if is_weighted and reduction == "mean":
        return losses.sum() / given["weight"].sum()
    return _reduced(losses, reduction)


@rule(
    "cosine_embedding_loss triplet_margin_loss multi_margin_loss multilabel_margin_loss "
    "multilabel_soft_margin_loss",
    functional,
)
def _by_row(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, reduction = _named(func, args, kwargs)
    lead, weight = leader(given), given.get("weight")
    if lead is None or lead.row_dim or args[0].ndim < 2 or 0 in lead.owners.counts:
        return NotImplemented

    def place(tensor: Tensor) -> int:
        return -1 if tensor.ndim < args[0].ndim and tensor is weight else 0

    return _reduced(lead.like(on_parts(func, (), given | {"reduction": "none"}, lead, place)), reduction)


@rule("triplet_margin_with_distance_loss", functional)
def _triplet(func: Any, anchor: Tensor, positive: Tensor, negative: Tensor, /, **options: Any) -> Any:
    """The program's own distance gets whole batches."""
    distance = options.get("distance_function") or torch.pairwise_distance
    far = distance(anchor, negative)
    far = torch.minimum(far, distance(positive, negative)) if options.get("swap") else far
    losses = (options.get("margin", 1.0) + distance(anchor, positive) - far).clamp_min(0)
    return _reduced(losses, options.get("reduction", "mean"))


@rule("gaussian_nll_loss", functional)
def _gaussian(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, reduction = _named(func, args, kwargs)
    lead = given["input"]
    if type(lead) is not Rows or lead.row_dim or given["target"].ndim != lead.ndim:
        return NotImplemented
    return _reduced(
        lead.like(on_parts(func, (), given | {"reduction": "none"}, lead, lambda _: 0)), reduction
    )


@rule("ctc_loss", functional)
def _ctc(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, reduction = _named(func, args, kwargs)
    scores, targets = given["log_probs"], given["targets"]
    if type(scores) is not Rows or (scores.ndim, scores.row_dim) != (3, 1) or 0 in scores.owners.counts:
        return NotImplemented
    mixes_rows()
    owners, lengths = scores.owners, torch.as_tensor(given["target_lengths"])
    if targets.ndim == 1:  # All rows' targets, one after the other
        every = whole_of(lengths, owners).cpu().numpy()
        given["targets"] = own(targets, 0, owners.of(owners.group, owners.by_position(), every))
    else:
        given["targets"] = own(targets, 0, owners)
    given["log_probs"], given["target_lengths"] = scores.part, own(lengths, 0, owners)
    given["input_lengths"] = own(torch.as_tensor(given["input_lengths"]), 0, owners)
    each = func(**given, reduction="none")
    if reduction == "mean":
        each = each / given["target_lengths"].to(each).clamp(min=1)
    return _reduced(scores.like(each, 0), reduction)
