"""Functions that broadcast their tensors, and mix elements only in the last few dimensions, if at all."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distcore_torch.rows import leaves
from distcore_torch.rows.aligning import leader, on_parts, results, sizes_of, whole_of
from distcore_torch.rows.calls import OPERATORS, RULES, argument, changed_by, rule
from distcore_torch.rows.tensor import Rows

_MATHEMATICS = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor ceil clamp clamp_max clamp_min clip complex conj conj_physical copy copysign cos cosh deg2rad
    digamma div divide eq erf erfc erfinv exp exp2 expm1 fill fix float_power floor floor_divide fmax fmin
    fmod frac frexp gcd ge greater greater_equal gt heaviside hypot i0 igamma igammac imag isclose isfinite
    isinf isnan isneginf isposinf isreal lcm ldexp le lerp less less_equal lgamma log log10 log1p log2
    logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum
    mul multiply mvlgamma nan_to_num ne neg negative nextafter not_equal polar polygamma positive pow rad2deg
    real reciprocal remainder resolve_conj resolve_neg round rsqrt rsub sgn sigmoid sign signbit sin sinc sinh
    sqrt square sub subtract tan tanh true_divide trunc xlogy zero
"""
_ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 rrelu selu
    silu softplus softshrink softsign tanhshrink threshold dropout alpha_dropout
"""
_SPECIAL = """
    digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammainc gammaincc gammaln i0 i0e i1 i1e log1p
    log_ndtr logit ndtr ndtri polygamma psi sinc xlog1py xlogy zeta
"""
_CONVERSIONS = """
    bfloat16 bool byte cdouble cfloat char clone contiguous cpu cuda detach detach_ double float half int long
    pin_memory short zeros_like ones_like empty_like full_like
"""
_SAMPLERS = """
    rand_like randn_like randint_like bernoulli poisson binomial _standard_gamma bernoulli_ cauchy_
    exponential_ geometric_ log_normal_ normal_ random_ uniform_
"""


def broadcasting(func: Any, /, *args: Any, mixed: int = 0, **kwargs: Any) -> Any:
    """The rule for a function that mixes elements only in so many last dimensions, which it keeps."""
    target = changed_by(func, args, kwargs)
    lead = leader((args, kwargs)) if target is None else target
    if type(lead) is not Rows or (back := lead.ndim - lead.row_dim) <= mixed or kwargs.get("generator"):
        return NotImplemented
    result = on_parts(func, args, kwargs, lead, lambda tensor: tensor.ndim - back)
    first = result if isinstance(result, Tensor) else result[0]
    return results(result, lead, first.ndim - back, args)


def _with_in_place(names: str) -> str:
    return " ".join(f"{name} {name}_" for name in names.split())


rule(_with_in_place(_MATHEMATICS) + _SAMPLERS + "broadcast_tensors")(broadcasting)
rule(_with_in_place(_ACTIVATIONS), torch, Tensor, functional)(broadcasting)
rule(_SPECIAL, torch.special)(broadcasting)
rule(" ".join(f"__{way}{name}__" for name in OPERATORS.split() for way in ("", "r", "i")), Tensor)(
    broadcasting
)
rule("__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __neg__ __pos__ __abs__ __invert__", Tensor)(broadcasting)
rule("tril tril_ triu triu_")(functools.partial(broadcasting, mixed=2))


@rule("where")
def _where(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        return RULES[torch.nonzero](torch.nonzero, *args, as_tuple=True)
    return broadcasting(func, *args, **kwargs)


@rule(_CONVERSIONS + " view_as_real view_as_complex")
@rule("to type type_as", Tensor)
def _converted(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Any other tensor among the arguments gives only its dtype and device."""
    others = [each.part if type(each) is Rows else each for each in args]
    if type(x) is not Rows:
        return func(x, *others, **kwargs)
    if func is torch.view_as_complex and x.row_dim == x.ndim - 1:
        return NotImplemented
    result = func(x.part, *others, **kwargs)
    if not isinstance(result, Tensor):
        return result
    if kwargs.get("requires_grad"):
        leaves.scale_gradient(result, x.owners.group)
    return x.like(result)


@rule("as_tensor asarray tensor", torch)
def _as_tensor(func: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    return _converted(func, x, *args, **kwargs) if type(x) is Rows else NotImplemented


@rule("isin bucketize", torch)
def _looked_up(func: Any, x: Any, table: Any = None, /, **kwargs: Any) -> Any:
    if type(x) is not Rows or table is None or type(table) is Rows:
        return NotImplemented
    return x.like(func(x.part, whole_of(table, x.owners), **kwargs))


@rule("one_hot", functional)
def _one_hot(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    classes = argument(args, kwargs, 0, "num_classes", -1)
    return x.like(func(x.part, int(x.max()) + 1 if classes == -1 else classes))


@rule("equal allclose")
def _all_alike(func: Any, a: Any, b: Any, /, *args: Any, **kwargs: Any) -> Any:
    if func in (torch.equal, Tensor.equal):
        return list(sizes_of(a)) == list(sizes_of(b)) and bool((a == b).all())
    return bool(torch.isclose(a, b, *args, **kwargs).all())
