"""Noticing that a tensor has changed, also through `data` or NumPy, which leave its version as it was.

Host memory is simply read again. Reading a device's would make the host wait, so that is marked as
copy-on-write, with no copy to go with it. Asking for the right to write clears the mark and moves nothing,
and only then is the memory read.
"""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from distcore_torch import _private

_digests = WeakIdKeyDictionary()
"""Of each storage on a device, when it was last read."""
_followed = WeakIdKeyDictionary()
"""The tensors with those storages."""


def state_of(tensor: Tensor, follows_devices: bool = False) -> tuple[int, int]:
    """Return a tensor's version and a digest of its memory. On a device, that is 0 unless asked for."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not (is_dense and tensor.numel()) or tensor.is_meta or _private.is_in_transform():
        return _private.version(tensor), 0
    if is_on_host(tensor):
        return _private.version(tensor), _digest(tensor)
    return _private.version(tensor), _digest_on_device(tensor) if follows_devices else 0


def is_on_host(tensor: Tensor) -> bool:
    """Whether reading a tensor waits for no device."""
    return tensor.is_cpu


@contextlib.contextmanager
def only_reading(tensors: Iterable[Tensor | None] | None = None) -> Iterator[None]:
    """Return a scope that only reads some tensors, by default all, whatever rights its kernels ask for."""
    with _private.unseen():
        candidates = () if not _followed else list(_followed) if tensors is None else tensors
        marked = [t for t in candidates if t is not None and t in _followed and _private.is_copy_on_write(t)]
    yield
    with _private.unseen():
        for tensor in marked:
            _mark(tensor)


def _digest_on_device(tensor: Tensor) -> int:
    """Views share the mark, so the digest is that of the whole storage."""
    storage = tensor.untyped_storage()
    _followed[tensor] = True
    if storage not in _digests or not _private.is_copy_on_write(tensor):
        _digests[storage] = _digest(
            torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).cpu()
        )
        _mark(tensor)
    return int(_digests[storage])


def _mark(tensor: Tensor) -> None:
    if not _private.is_copy_on_write(tensor):
        with contextlib.suppress(RuntimeError):  # Another library's memory takes no mark, and is always read.
            _private.lazy_clone(tensor.detach())


def _digest(tensor: Tensor) -> int:
    values = tensor.detach().resolve_conj().resolve_neg()
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).contiguous()
    memory = (ctypes.c_char * values.nbytes).from_address(values.data_ptr())  # NumPy would forbid resizing.
    return xxhash.xxh3_64_intdigest(memory)
