"""What the calls in PyTorch's pickles stand for: tensors, arrays and plain values."""

import collections
import math
import re
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from distcore.checkpoint.store.documents import MAX_INTEGER_BITS, count
from distcore.checkpoint.store.formats.pickles import Name, PickledCall, as_dict
from distcore.checkpoint.store.header import DTYPES, checked_dtype, checked_shape
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief
from distcore.checkpoint.store.reader import MAX_NAME_LENGTH

MAX_DEPTH = 100

_STORAGES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128", "Untyped": "uint8"},
}
_TENSOR = re.compile(r"torch\._utils\._rebuild_tensor(_v2|_v3)?")
_AROUND_TENSOR = re.compile(r"torch\._utils\._rebuild_(parameter(_with_state)?|device_tensor_from_\w+)")
_NUMPY = re.compile(r"numpy\._?core\.multiarray\.(scalar|_reconstruct)")
_PATH = re.compile(r"pathlib(\._local)?\.\w*Path")
_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_SETS = {"builtins.set": set, "builtins.frozenset": frozenset}
_HARMLESS = re.compile(r"torch\.device|datetime\.\w+|builtins\.(range|slice)|collections\.deque")
_SCALARS = (type(None), bool, int, float, str, bytes)


@attrs.frozen
class PickledStorage:
    """A block of memory that tensors view."""

    key: str
    dtype: str
    elements: int

    @property
    def nbytes(self) -> int:
        return self.elements * DTYPES[checked_dtype(self.dtype, "a tensor")].itemsize


@attrs.frozen
class Tensor:
    """A view of a storage. The offset and the strides count elements."""

    storage: PickledStorage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pending: tuple[np.ufunc, ...]
    """What PyTorch has only noted, and not yet done to the values: conjugating or negating them."""


@attrs.frozen
class Skipped:
    """An object without tensors, which only its own code could build."""

    kind: str


def storage_of(identifier: Any) -> PickledStorage:
    """Return what a persistent id stands for."""
    if type(identifier) is tuple and identifier[:1] == ("module",):
        raise Unsupported("it holds a whole model, which is code. Save its state_dict() instead")
    match identifier:
        case ("storage", Name(_, name), str(key), _, elements, *view) if view in ([], [None]):
            kind = name.removesuffix("Storage")
            return PickledStorage(key, _STORAGES.get(kind, kind), count(elements, "the size of a storage"))
    raise Invalid(f"it refers to {brief(identifier)}, which is no storage")


class Builder:
    """Turns a parsed pickle into plain values, with a `Tensor`, an array or a `Skipped` for the rest."""

    def __init__(self, size: int) -> None:
        """`size` is the pickle's. One that refers to its parts many times must not grow far beyond it."""
        self._budget = 8 * size + (1 << 16)

    def build(self, node: Any, key: str = "", depth: int = 0) -> Any:
        """`key` is the node's name, for messages."""
        self._spend(1)
        if type(node) is int and node.bit_length() > MAX_INTEGER_BITS:
            raise Invalid("it holds an integer that is too large")
        if type(node) in _SCALARS:
            return node
        if depth > MAX_DEPTH:
            raise Invalid(f"it is nested more than {MAX_DEPTH} levels deep, or contains itself")

        def inner(child: Any, name: object = "") -> Any:
            return self.build(child, f"{key}.{name}".strip(".")[:MAX_NAME_LENGTH], depth + 1)

        if type(node) in (list, tuple):
            return type(node)(inner(child, index) for index, child in enumerate(node))
        if type(node) is dict:
            if all(type(name) in _SCALARS and _is_short(name) for name in node):
                return {name: inner(child, name) for name, child in node.items()}
            return self._skip(node, "a dict with objects as keys", key)
        if type(node) is not PickledCall:
            return self._skip(node, str(node) if type(node) is Name else "a storage", key)
        try:
            return self._call(node, key, inner)
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
            raise Invalid(f"{brief(key)} is not a valid {node.name:.100} ({str(error)[:100]!r})") from None

    def _call(self, call: PickledCall, key: str, inner: Callable[[Any], Any]) -> Any:
        name, arguments = call.name, call.arguments
        if _TENSOR.fullmatch(name):
            return _tensor(call, key)
        if _AROUND_TENSOR.fullmatch(name):
            return inner(arguments[0])
        if name == "torch._tensor._rebuild_from_type_v2":  # A subclass, or a tensor with attributes.
            function, kind, own, _ = arguments
            if type(kind) is Name and kind.module in ("torch", "torch.nn.parameter"):
                return inner(PickledCall(function, tuple(own)))
            raise Unsupported(
                f"{brief(key)} is a {brief(kind.name)}, which may be only one process's part of a tensor. "
                "Save whole, ordinary tensors, or use torch.distributed.checkpoint"
            )
        if name in _MAPPINGS:
            return self._mapping(call, inner)
        if name in _SETS:
            members = inner([*(arguments[0] if arguments else ()), *call.elements])
            is_simple = all(type(member) in _SCALARS for member in members)
            return _SETS[name](members) if is_simple else self._skip(call, name, key)
        if name == "torch.Size":
            return checked_shape(list(arguments[0]), key)
        if name in ("_codecs.encode", "builtins.bytes", "builtins.bytearray"):
            data: Any = inner(arguments[0]) if arguments else b""
            self._spend(len(data))
            return data if type(data) is bytes else data.encode("latin1")
        if _PATH.fullmatch(name):
            self._spend(sum(map(len, arguments)))
            return "/".join(arguments).replace("//", "/", 1)
        if _NUMPY.fullmatch(name):
            return self._array(call, key, inner)
        if name == "argparse.Namespace":
            return inner(call.state or {})
        if call.items:  # A subclass of dict.
            return inner(call.items)
        if call.is_instance or _HARMLESS.fullmatch(name):
            return self._skip(call, name, key)
        if name.startswith("torch._utils._rebuild"):
            raise Unsupported(
                f"{brief(key)} is a sparse, quantized, nested or meta tensor. Save it as an ordinary one"
            )
        raise Unsupported(
            f"to build {brief(key)} it would call {brief(name)}, and no code from a file is run. "
            "Save only tensors and plain values, such as a model's state_dict()"
        )

    def _mapping(self, call: PickledCall, inner: Callable[[Any], Any]) -> Any:
        given = call.arguments[0] if call.arguments and "default" not in call.name else {}
        self._spend(len(given))
        start = (
            given if type(given) is dict else as_dict([part for key, value in given for part in (key, value)])
        )
        built = inner(start | call.items)
        return collections.Counter(built) if "Counter" in call.name and type(built) is dict else built

    def _array(self, call: PickledCall, key: str, inner: Callable[[Any], Any]) -> Any:
        is_scalar = call.name.endswith("scalar")
        shape, kind, is_fortran, data = (
            ((), call.arguments[0], False, call.arguments[1]) if is_scalar else call.state[1:]
        )
        code, order = kind.arguments[0], kind.state[1]
        if not re.fullmatch(r"[<>|][biufc](1|2|4|8)", order + code):
            return self._skip(call, "numpy.ndarray", key)
        data = inner(data)
        flat = np.frombuffer(data.encode("latin1") if type(data) is str else data, order + code)
        array = flat.reshape(checked_shape(list(shape), key), order="F" if is_fortran else "C")
        return array.item() if is_scalar else array

    def _skip(self, node: Any, kind: str, key: str) -> Skipped:
        """Leaving out an object must not lose weights unnoticed."""
        seen, pending = set(), [node]
        while pending:
            self._spend(1)
            if type(each := pending.pop()) is PickledStorage:
                raise Unsupported(
                    f"{brief(key) if key else 'it'} is {brief(kind)}, which has tensors that only its own "
                    "code could take out, and no code from a file is run. Save its state_dict() instead"
                )
            if type(each) in (PickledCall, dict, list, tuple) and id(each) not in seen:
                seen.add(id(each))
                if type(each) is PickledCall:
                    pending += (each.arguments, each.state, each.items, each.elements)
                else:
                    pending += (*each, *each.values()) if type(each) is dict else each
        return Skipped(kind[:200])

    def _spend(self, amount: int) -> None:
        self._budget -= amount
        if self._budget < 0:
            raise Invalid("it repeats its parts until it is over 8 times its own size")


def _is_short(name: Any) -> bool:
    if type(name) is int:
        return name.bit_length() <= 128
    return not isinstance(name, str | bytes) or len(name) <= MAX_NAME_LENGTH


def _tensor(call: PickledCall, key: str) -> Tensor:
    storage, offset, shape, strides, *rest = call.arguments
    if type(storage) is not PickledStorage or len(shape) != len(strides):
        raise ValueError("it lacks a storage or strides")
    dtype = rest.pop(2).name if call.name.endswith("v3") else storage.dtype
    flags = (rest[2] if rest[2:] else None) or {}
    tensor = Tensor(
        storage,
        checked_dtype(dtype, key),
        count(offset, "an offset"),
        checked_shape(list(shape), key),
        tuple(count(stride, "a stride") for stride in strides),
        tuple(each for flag, each in (("conj", np.conjugate), ("neg", np.negative)) if flags.get(flag)),
    )
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if math.prod(shape) and (last + 1) * DTYPES[tensor.dtype].itemsize > storage.nbytes:
        raise Invalid(f"{brief(key)} is larger than its storage")
    return tensor
