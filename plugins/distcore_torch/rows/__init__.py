"""Batches that look whole, while each rank holds its own rows."""

from typing import TypeVar

from torch import nn

from distcore import ArgumentError

__all__ = ["row_wise"]

DECLARED = "_distcore_row_wise"
"""The attribute of a module that the program has declared row-wise."""

_Module = TypeVar("_Module", bound=nn.Module)


def row_wise(module: _Module) -> _Module:
    """Promise that a module of a distributed model treats each row alone, and return it.

    It then gets this rank's rows as ordinary tensors from its first call on, and each tensor that it returns
    must have those rows. distcore finds most such modules by itself, but not those that sort rows or that
    call a kernel of their own.
    """
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"row_wise takes a torch.nn.Module, not a {type(module).__name__}.")
    vars(module)[DECLARED] = True
    return module
