"""Products of matrices. A sum over the rows gives each rank a term, and rows on both sides gather one."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distcore_torch.rows.aligning import leader, own
from distcore_torch.rows.calls import rule
from distcore_torch.rows.rules.reductions import total
from distcore_torch.rows.tensor import Rows


def contract(
    compute: Callable[..., Tensor], tensors: Sequence[Any], terms: Sequence[str], output: str
) -> Any:
    """Compute a product whose dimensions have letters, as in ``einsum``."""
    if (lead := leader(tensors)) is None:
        return NotImplemented
    letter = next(term for tensor, term in zip(tensors, terms, strict=True) if tensor is lead)[lead.row_dim]
    if any(term.count(letter) > 1 for term in terms):
        return NotImplemented
    result = compute(
        *(own(t, term.find(letter), lead.owners) for t, term in zip(tensors, terms, strict=True))
    )
    return lead.like(result, output.index(letter)) if letter in output else total(lead, result)


def _stacks(*ndims: int) -> list[str]:
    """Return letters for so many leading dimensions of each tensor, which broadcast, and for the result's."""
    letters = string.ascii_uppercase[: max(0, *ndims)]
    return [*(letters[len(letters) - ndim :] if ndim > 0 else "" for ndim in ndims), letters]


@rule("matmul mm bmm mv dot __matmul__ __rmatmul__")
def _matmul(func: Any, /, *pair: Any, **kwargs: Any) -> Any:
    if len(pair) != 2 or kwargs:
        return NotImplemented
    if func is Tensor.__rmatmul__:
        func, pair = torch.matmul, pair[::-1]
    left, right, both = _stacks(*(tensor.ndim - 2 for tensor in pair))
    rows, columns = "i" * (pair[0].ndim > 1), "k" * (pair[1].ndim > 1)
    return contract(func, pair, [f"{left}{rows}j", f"{right}j{columns}"], both + rows + columns)


@rule("addmm baddbmm")
def _added_product(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    args += tuple(kwargs[name] for name in ("mat1", "mat2", "batch1", "batch2") if name in kwargs)
    kwargs = {name: kwargs[name] for name in ("alpha", "beta") if name in kwargs}
    if len(args) != 3:
        return NotImplemented
    output = "bik"[-args[1].ndim :]
    terms = [output[len(output) - args[0].ndim :], output[:-1] + "j", output[:-2] + "jk"]
    if any(type(t) is Rows and term[t.row_dim] == "j" for t, term in zip(args, terms, strict=True)):
        return args[0] * kwargs.get("beta", 1) + args[1] @ args[2] * kwargs.get("alpha", 1)
    return contract(lambda *own: func(*own, **kwargs), args, terms, output)


@rule("linear", torch.nn.functional)
def _linear(func: Any, input: Any, weight: Any, bias: Any = None) -> Any:
    if type(input) is Rows and type(weight) is not Rows and input.row_dim < input.ndim - 1:
        return input.like(func(input.part, own(weight, -1, input.owners), own(bias, -1, input.owners)))
    product = input @ (weight.mT if weight.ndim > 1 else weight)
    return product if bias is None else product + bias


@rule("outer ger")
def _outer(func: Any, left: Tensor, right: Tensor) -> Any:
    return contract(func, (left, right), "ik", "ik")


@rule("cdist", torch)
def _cdist(func: Any, left: Tensor, right: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if any(type(t) is Rows and t.row_dim == t.ndim - 1 for t in (left, right)):
        return NotImplemented
    ours, theirs, both = _stacks(left.ndim - 2, right.ndim - 2)
    return contract(
        lambda *own: func(*own, *args, **kwargs), (left, right), [ours + "ij", theirs + "kj"], both + "ik"
    )


@rule("einsum", torch)
def _einsum(func: Any, equation: Any, /, *tensors: Any) -> Any:
    if not isinstance(equation, str):
        return NotImplemented
    if len(tensors) == 1 and isinstance(tensors[0], tuple | list):
        tensors = tuple(tensors[0])
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    hidden = [t.ndim - len(term.replace("...", "")) for t, term in zip(tensors, terms, strict=True)]
    digits = string.digits[: max(hidden)]
    terms = [term.replace("...", digits[len(digits) - n :]) for term, n in zip(terms, hidden, strict=True)]
    return contract(lambda *own: func(equation, *own), tensors, terms, output.replace("...", digits))
