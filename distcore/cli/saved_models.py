"""The parameters of a model that is named on the command line by its saved weights."""

import collections
import os
from pathlib import Path

from distcore.checkpoint import store
from distcore.checkpoint.state.meaning import StateSummary, meaning_of
from distcore.checkpoint.state.translation import BOXED
from distcore.checkpoint.store import files, names
from distcore.checkpoint.store.huggingface import read_config
from distcore.checkpoint.store.problems import brief
from distcore.errors import ArgumentError
from distcore.parameters import Parameter
from distcore.plans.weights import Weight, described


def saved_parameters(path: str, select: str) -> list[Parameter]:
    """Describe the model in a checkpoint of any format, or in the part of it that `select` names."""
    if names.save_id_of(os.path.basename(path)):
        raise ArgumentError(f"{path} is one rank's part of a checkpoint. Give the checkpoint's directory.")
    weights: dict[str, Weight] = {}
    for each in _shards_without_index(Path(path)) or [path]:
        with store.open_checkpoint(each) as reader:
            if reader.format == "Keras":
                raise ArgumentError(f"{path} has other names than the model's layers have. Give a factory.")
            found = _weights(reader, select)
        if twice := sorted(weights.keys() & found.keys()):
            raise ArgumentError(f"Several files in {path} hold {brief(twice[0])}. Name one file.")
        weights |= found
    has_config = reader.format in ("safetensors", "torch.save")
    return described(
        path,
        weights,
        read_config(files.open_folder(reader.path).split()[0], strict=True) if has_config else {},
    )


def _shards_without_index(folder: Path) -> list[str]:
    found = sorted(file.name for file in folder.glob("[!.]*.safetensors*"))
    if any(name.endswith(".json") or names.save_id_of(name) for name in found):
        return []
    return [str(folder / name) for name in found if name.endswith(".safetensors")]


def _weights(reader: store.Reader, select: str) -> dict[str, Weight]:
    """Our own checkpoints say which tensors belong to a model, an optimizer or a random generator."""
    prefix = select.removesuffix(".") + "." if select else ""
    summary = StateSummary.of(reader)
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
        name: Weight(reader.tensors[key].shape, reader.tensors[key].dtype, out_first, tuple(tied))
        for key, (name, *tied) in spellings.items()
    }
