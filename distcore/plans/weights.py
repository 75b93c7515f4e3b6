"""A model's parameters, from the names and shapes in its files."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from distcore.errors import ArgumentError
from distcore.parameters import Parameter, Use, head_size_of, projection_role, use_by_name
from distcore.reading import brief

_BUFFERS = ("running_mean", "running_var", "moving_mean", "moving_variance", "inv_freq", "masked_bias")
_ATTENTION = re.compile("attn|attention", re.IGNORECASE)
_TOKEN_TABLE = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|shared)\.weight")


@attrs.frozen
class Weight:
    """A tensor as a file lists it."""

    shape: tuple[int, ...]
    dtype: str
    out_first: bool
    aliases: tuple[str, ...]


def described(path: str, entries: dict[str, Weight], config: Mapping[str, Any]) -> list[Parameter]:
    """Describe a model by the names and shapes of its weights, and its Hugging Face configuration if any."""
    if not entries:
        raise ArgumentError(f"{path} holds no tensors. Give the file or folder of a model's weights.")
    names = sorted(entries, key=_in_counting_order)
    table = next(filter(_TOKEN_TABLE.fullmatch, names), None)
    if table and "lm_head.weight" not in (*entries, *entries[table].aliases) and _ties_its_head(config):
        entries[table] = attrs.evolve(entries[table], aliases=(*entries[table].aliases, "lm_head.weight"))
    head_size = head_size_of(config)
    return [_parameter(name, entries[name], head_size) for name in names]


def _ties_its_head(config: Mapping[str, Any]) -> bool:
    """Whether this is a Hugging Face language model whose file leaves out the tied output layer."""
    predicts_tokens = re.search("CausalLM|LMHead|ConditionalGeneration", brief(config.get("architectures")))
    return bool(predicts_tokens and config.get("tie_word_embeddings", True))


def _in_counting_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _parameter(path: str, entry: Weight, head_size: int | None) -> Parameter:
    shape, head = entry.shape, None
    use, *tied = (
        use_by_name(*name.rpartition(".")[::2], shape, weight_is_out_first=entry.out_first)
        for name in (path, *entry.aliases)
    )
    role = projection_role(use.layer) if _ATTENTION.search(use.layer.rpartition(".")[0]) else None
    dim = use.out_dim if role == "out" else use.in_dim
    if role and use.name == "kernel" and len(shape) == 3:  # The heads have a dimension to themselves.
        use = Use(use.layer, use.name, in_dim=0, out_dim=1 if role == "out" else 2)
    elif role and head_size and dim is not None and shape[dim] % head_size == 0:
        is_per_head = use.name == "bias" and len(shape) == 2
        head = None if is_per_head else (dim, head_size)
    is_mask = use.name == "bias" and len(shape) == 4
    trainable = bool(re.match("b?float|complex", entry.dtype)) and use.name not in _BUFFERS and not is_mask
    return Parameter(shape, entry.dtype, (use, *tied), trainable, head)
