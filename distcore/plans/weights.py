"""A model's parameters, from the names and shapes in its files. Only safetensors are read here."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from distcore.errors import ArgumentError
from distcore.plans.naming import head_size_of, projection_role, use_by_name
from distcore.plans.parameters import Parameter, Use
from distcore.reading import brief
from distcore.sharding.checks import MAX_DIMS

MAX_JSON_BYTES = 100_000_000
"""For an index or a configuration. The safetensors library has the same limit for a header."""

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_BUFFERS = ("running_mean", "running_var", "moving_mean", "moving_variance", "inv_freq", "masked_bias")
_ATTENTION = re.compile("attn|attention", re.IGNORECASE)
_TOKEN_TABLE = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|shared)\.weight")


@attrs.frozen
class Weight:
    """A tensor as a file lists it."""

    file: str
    shape: tuple[int, ...]
    dtype: str
    out_first: bool
    aliases: tuple[str, ...]


def read_parameters(path: Path) -> list[Parameter]:
    """Describe the model in a safetensors file, or in a folder or an index of them."""
    try:
        entries = _entries(path)
        config_file = (path if path.is_dir() else path.parent) / "config.json"
        config = _json_object(config_file) if config_file.is_file() else {}
    except OSError as error:
        raise ArgumentError(f"{error.filename or path} cannot be read: {error.strerror or error}.") from None
    return described(str(path), entries, config)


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


def _entries(path: Path) -> dict[str, Weight]:
    if not path.is_dir():
        return _indexed(path) if path.suffix == ".json" else _header(path)
    indexes = sorted(path.glob("*.safetensors.index.json"))
    if len(indexes) > 1:
        raise ArgumentError(f"{path} has several indexes: {brief([i.name for i in indexes])}. Name one.")
    if indexes:
        return _indexed(indexes[0])
    files = sorted(file for file in path.glob("*.safetensors") if not file.name.startswith("."))
    if not files:
        raise ArgumentError(f"{path} has no .safetensors file. For other formats, give a factory.")
    entries: dict[str, Weight] = {}
    for file in files:
        for name, entry in _header(file).items():
            if (first := entries.setdefault(name, entry)) is not entry:
                raise ArgumentError(f"Both {first.file} and {file} hold {brief(name)}. Name one file.")
    return entries


def _indexed(index: Path) -> dict[str, Weight]:
    files = _json_object(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ArgumentError(f"{index} has no weight_map from tensors to files. Give the model's folder.")
    headers = {}
    for file in dict.fromkeys(files.values()):
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ArgumentError(f"{index} names {brief(file)}, outside its folder. Keep the files together.")
        headers[file] = _header(index.parent / file)
    for name, file in files.items():
        if name not in headers[file]:
            raise ArgumentError(f"{index} puts {brief(name)} in {file}, which lacks it. Copy both again.")
    return {name: headers[file][name] for name, file in files.items()}


def _header(file: Path) -> dict[str, Weight]:
    import safetensors

    if not file.is_file():
        raise ArgumentError(f"{file} is missing, or is not a regular file.")
    with file.open("rb") as start:
        if start.read(20).startswith(b"version https://git"):
            raise ArgumentError(f"{file} is a Git LFS pointer. Fetch the weights with `git lfs pull`.")
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            metadata = opened.metadata() or {}
            views = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            tensors = {name: (tuple(view.get_shape()), view.get_dtype()) for name, view in views.items()}
    except safetensors.SafetensorError as error:
        raise ArgumentError(
            f"{file} is damaged or is not a safetensors file ({str(error)[:200]}). Copy it again; for other "
            "formats, give a factory."
        ) from None
    # Of tied tensors, the library saves one and notes the others' names in the metadata.
    aliases = defaultdict(list)
    for alias, kept in sorted(metadata.items()):
        if alias != "format" and alias not in tensors:
            aliases[kept].append(alias)
    out_first = metadata.get("format") not in ("tf", "flax")
    entries = {}
    for name, (shape, code) in tensors.items():
        if len(shape) > MAX_DIMS:
            raise ArgumentError(f"{file}: {brief(name)} has {len(shape)} dimensions; the most is {MAX_DIMS}.")
        dtype = re.sub("^[A-Z]+", lambda kind: _KINDS.get(kind[0], kind[0]), code).lower()
        entries[name] = Weight(str(file), shape, dtype, out_first, tuple(aliases[name]))
    return entries


def _json_object(file: Path) -> dict[str, Any]:
    with file.open("rb") as opened:
        data = opened.read(MAX_JSON_BYTES + 1)
    if len(data) > MAX_JSON_BYTES:
        raise ArgumentError(f"{file} has more than {MAX_JSON_BYTES} bytes, the most for a JSON file.")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{file} is not valid JSON: {error}. Repair it or copy it again.") from None
    if not isinstance(value, dict):
        raise ArgumentError(f"{file} must hold a JSON object, not {brief(value)}.")
    return value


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
