"""The parameters of a model that is named on the command line by its saved weights."""

import collections
import os
from pathlib import Path

from distcore.checkpoint import store
from distcore.checkpoint.state.meaning import Summary, meaning_of
from distcore.checkpoint.store import files, names
from distcore.checkpoint.store.huggingface import read_config
from distcore.checkpoint.store.problems import brief
from distcore.checkpoint.translation.loading import BOXED
from distcore.errors import ArgumentError
from distcore.plans import Parameter
from distcore.plans.weights import Weight, described, read_parameters


def saved_parameters(path: str, select: str) -> list[Parameter]:
    """Describe the model in a checkpoint of any format, or in the part of it that `select` names."""
    if names.save_id_of(os.path.basename(path)):
        raise ArgumentError(f"{path} is one rank's part of a checkpoint. Give the checkpoint's directory.")
    if not select and _is_safetensors(Path(path)):
        return read_parameters(Path(path))
    with store.open_checkpoint(path) as reader:
        if reader.format == "Keras":
            raise ArgumentError(f"{path} has other names than the model's layers have. Give a factory.")
        folder = files.split(reader.path)[0] if reader.format in ("safetensors", "torch.save") else None
        return described(path, _weights(reader, select), read_config(folder) if folder else {})


def _is_safetensors(path: Path) -> bool:
    if not path.is_dir():
        return ".safetensors" in path.name and path.exists()
    found = [file.name for file in path.glob("*.safetensors*")]
    return bool(found) and not any(map(names.save_id_of, found))


def _weights(reader: store.Reader, select: str) -> dict[str, Weight]:
    """Our own checkpoints say which tensors belong to a model, an optimizer or a random generator."""
    prefix = select.removesuffix(".") + "." if select else ""
    summary = Summary.of(reader)
    meanings = {key: meaning_of(reader, key) for key in reader.tensors if key.startswith(prefix)}
    has_model = any(meaning.model for meaning in meanings.values())
    spellings = collections.defaultdict(list)
    for key, meaning in meanings.items():
        if meaning.model >= has_model and not (meaning.random or meaning.optimizer is not None):
            name = key.removeprefix(prefix)
            name = name.removesuffix(BOXED) if reader.format == "Orbax" else name
            spellings[reader.aliases.get(key, key)].append(name.removeprefix("params."))
    if select and not spellings:
        parts = sorted({key.partition(".")[0] for key in reader.tensors})
        raise ArgumentError(f"{reader.path} has no weights under {select!r}. Its parts are {brief(parts)}.")
    out_first = (summary.framework or reader.framework) not in ("jax", "tensorflow")
    return {
        name: Weight(
            reader.path, reader.tensors[key].shape, reader.tensors[key].dtype, out_first, tuple(tied)
        )
        for key, (name, *tied) in spellings.items()
    }
