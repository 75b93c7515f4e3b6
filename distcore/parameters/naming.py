"""What the usual names of layers, parameters and attributes say about a model."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from distcore.parameters.description import Use

_NEUTRAL = {
    **dict.fromkeys(["kernel", "embedding", "embeddings", "scale", "gamma", "w"], "weight"),
    **dict.fromkeys(["beta", "b"], "bias"),
}
# A name such as embed_out or embedding_projection belongs to a dense layer.
_TABLE = re.compile(r"(?!.*(_out|proj|_mapping))(.*embed.*|(.*_)?emb|wte|wpe|shared)", re.IGNORECASE)
_IN_FIRST = ("c_attn", "c_fc", "c_proj", "q_attn")
"""GPT-2's dense layers, which keep their input features first in PyTorch too."""

_HEAD_SIZES = (
    *("head_dim", "head_size", "attention_head_size", "key_dim", "key_value_proj_dim", "d_kv", "d_head"),
    *("dim_head", "dim_per_head", "_key_dim"),
)
_WIDTHS = (
    *("qkv_features", "inner_dim", "all_head_size", "embed_dim", "hidden_size", "d_model", "n_embd"),
    *("n_embed", "hidden_dim", "dim", "width"),
)
_HEAD_COUNTS = (
    *("num_heads", "n_head", "n_heads", "num_attention_heads", "nhead", "heads", "encoder_attention_heads"),
    "attention_heads",
)
_DENSE = r"(_(proj|projection|dense|lin|linear|layer))?"
_HEADS_OUT = re.compile(
    rf"(to_|w_?)?(q|k|v|kv|qkv|query|key|value|query_key_value){_DENSE}|c_attn|q_attn|in_proj"
)
_HEADS_IN = re.compile(rf"(to_|w_?)?(o|out|output|attention_output){_DENSE}|c_proj|proj|dense")


def neutral_name(name: str) -> str:
    """Return a dotted name with its last part spelt ``weight`` or ``bias``, if it means one of them."""
    front, dot, last = name.rpartition(".")
    return front + dot + _NEUTRAL.get(last, last)


def use_by_name(layer: str, name: str, shape: Sequence[int], *, weight_is_out_first: bool = False) -> Use:
    """Guess a parameter's input and output dimensions from names alone.

    ``weight_is_out_first`` says that a ``weight`` is laid out as in PyTorch, ``[out, in, ...]``.
    """
    owner, _, last = f"{layer}.{name}".rpartition(".")
    owner, ndim = owner.rpartition(".")[2], len(shape)
    is_weight = last == "weight" or last.endswith("_weight")
    if last in ("bias", "b", "in_proj_bias"):
        return Use(layer, name, out_dim=0 if ndim else None)
    if ndim == 2 and _TABLE.fullmatch(owner if last == "weight" else last):
        return Use(layer, name, in_dim=0, out_dim=1)
    if ndim < 2 or not (is_weight or last in ("kernel", "w")):
        return Use(layer, name)
    if is_weight and weight_is_out_first and owner not in _IN_FIRST:
        return Use(layer, name, in_dim=1, out_dim=0)
    return Use(layer, name, in_dim=ndim - 2, out_dim=ndim - 1)


def head_size_of(obj: object) -> int | None:
    """Return the size of one head, if an attention module or a configuration (object or mapping) tells it."""
    if size := _first_count(obj, _HEAD_SIZES):
        return size
    heads, width = _first_count(obj, _HEAD_COUNTS), _first_count(obj, _WIDTHS)
    return width // heads if heads and width and width % heads == 0 else None


def projection_role(layer_name: str) -> Literal["in", "out"] | None:
    """Return the side on which a dense child of an attention module has the heads.

    That is ``"out"`` for query, key and value projections, and ``"in"`` for the output projection. Of a
    dotted path, the last part counts.
    """
    name = layer_name.rpartition(".")[2].strip("_").lower()
    if _HEADS_OUT.fullmatch(name):
        return "out"
    return "in" if _HEADS_IN.fullmatch(name) else None


def _first_count(obj: object, names: Sequence[str]) -> int | None:
    for name in names:
        value = obj.get(name) if isinstance(obj, Mapping) else getattr(obj, name, None)
        if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0:
            return int(value)
    return None
