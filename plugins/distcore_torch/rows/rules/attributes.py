"""What a program asks about a batch, and the ways in which its values leave PyTorch."""

import copy
from typing import Any

import torch
from torch import Tensor

from distcore import UnsupportedError
from distcore.tensors import totals
from distcore_torch.rows import arrays
from distcore_torch.rows.aligning import own
from distcore_torch.rows.calls import KEEPS_NUMBERS, RULES, rule
from distcore_torch.rows.scope import mixes_rows
from distcore_torch.rows.tensor import Rows, parts

_ALIKE_IN_PARTS = """
    is_floating_point is_complex is_signed is_inference is_conj is_neg is_pinned is_shared element_size
    get_device itemsize is_cuda is_cpu is_meta is_sparse is_sparse_csr is_nested is_quantized is_mkldnn is_mps
    is_xla is_xpu requires_grad names has_names result_type record_stream _version _is_view _base
    _is_zerotensor _backward_hooks storage_offset
"""


@rule(_ALIKE_IN_PARTS, also=[KEEPS_NUMBERS])
def _ask_part(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return func(*parts(args), **parts(kwargs))


@rule("numel", torch)
def _numel(func: Any, x: Rows) -> Any:
    return x.numel()


@rule("nbytes", Tensor)
def _nbytes(func: Any, x: Rows) -> Any:
    return x.numel() * x.part.itemsize


@rule("stride", Tensor)
def _stride(func: Any, x: Rows, dim: int | None = None) -> Any:
    """Those of the part if the rows are outermost, and otherwise those of the gathered tensor."""
    strides = x.part.stride()
    if x.row_dim or strides[0] != max(strides):
        mixes_rows()
        strides = torch.empty(x.sizes(), device="meta").stride()
    return strides if dim is None else strides[dim]


@rule("data", Tensor)
def _data(func: Any, x: Rows) -> Rows:
    return x.like(x.part.data)


def _set_data(func: Any, x: Any, value: Tensor) -> None:
    mixes_rows()
    if type(x) is Rows:
        x.part.data = own(value, x.row_dim, x.owners)
    else:
        x.data = value.whole()


RULES[Tensor.data.__set__] = _set_data


def _read(x: Rows) -> Tensor:
    """Gather a batch for Python code."""
    totals.note_rows()
    return x.like(x.part.detach()).whole(asked=True)


@rule("numpy __array__ __dlpack__ __reduce_ex__", Tensor)
def _exported(func: Any, x: Rows, /, *args: Any, **kwargs: Any) -> Any:
    whole = _read(x)
    if is_shared := whole.is_cpu and func in (Tensor.numpy, Tensor.__array__):
        whole = arrays.memory_for(x, whole)
    result = func(whole.detach().requires_grad_(x.part.requires_grad), *args, **kwargs)
    if is_shared and result.ctypes.data == whole.data_ptr():
        arrays.add(x, arrays.track(x, whole, is_view=False), whole, whole, result)
    return result


@rule("item tolist", Tensor)
def _listed(func: Any, x: Rows) -> Any:
    return func(_read(x))


@rule("__deepcopy__", Tensor)
def _copied(func: Any, x: Rows, memo: dict[int, Any]) -> Rows:
    return x.like(copy.deepcopy(x.part, memo))


@rule("data_ptr untyped_storage storage __cuda_array_interface__", Tensor)
def _memory(func: Any, x: Rows) -> Any:
    if func.__name__ == "__get__":
        raise AttributeError("A batch is split between the ranks, and has no memory of its whole size.")
    raise UnsupportedError(
        f"{func.__name__}() asks for the memory of a batch, of which this rank has only its own rows. For a "
        "kernel that treats each row alone, mark its module with distcore_torch.rows.row_wise. Otherwise use "
        "rt.local(batch)."
    )
