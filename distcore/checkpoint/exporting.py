"""From a checkpoint to a Hugging Face model, without a framework or a job."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from distcore.checkpoint import store
from distcore.checkpoint.state import names, sources
from distcore.checkpoint.state.meaning import Meaning, Summary, meaning_of
from distcore.checkpoint.state.names import Rename
from distcore.checkpoint.store import exporting, files
from distcore.checkpoint.store.exporting import DEFAULT_SHARD_BYTES
from distcore.checkpoint.store.files import Path
from distcore.checkpoint.store.problems import brief
from distcore.checkpoint.store.progress import Progress, silent
from distcore.errors import ArgumentError, CheckpointError, offer
from distcore.plans.naming import neutral_name
from distcore.tensors.dtypes import FLOATS

LAYOUTS = ("saved", "torch")

_FORMATS = {"jax": "flax", "tensorflow": "tf", "torch": "pt"}
"""What the ``format`` in a file's metadata calls each framework."""
_ATTENTION = ("query", "key", "value", "out")
_STATISTICS = {"mean": "running_mean", "var": "running_var"}


def export(
    path: Path,
    destination: Path,
    *,
    select: str = "",
    rename: Rename = None,
    layout: Literal["saved", "torch"] = "saved",
    dtype: str | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    overwrite: bool = False,
    progress: Progress = silent,
) -> list[str]:
    """Write a checkpoint's tensors, whole, as safetensors, and return the files. Call it in one process.

    Args:
        destination: A ``.safetensors`` file, or a folder. That gets ``model.safetensors``, or shards and
            an index if the tensors exceed `max_shard_bytes`. Its other files stay.
        select: Take only this part of the state, such as ``"model"``, and drop that from the names.
        rename: As for `load`, applied after `select` and `layout`.
        layout: ``"torch"`` gives the standard layers of Flax and Keras PyTorch's names and layouts.
        dtype: Convert floating-point tensors to this.
        progress: Is called with the bytes written so far and in all.
    """
    if layout not in LAYOUTS:
        raise ArgumentError(f"layout is {layout!r:.40}. {offer(layout, LAYOUTS)}")
    if dtype is not None and dtype not in FLOATS:
        raise ArgumentError(f"dtype is {dtype!r:.40}. {offer(dtype, FLOATS)}")
    renamer = names.renamer(rename)
    with store.open_checkpoint(path) as reader:
        reader.check_files()
        _check_apart(reader, destination)
        summary = Summary.of(reader)
        noted = reader.meaning.get("format") if reader.format == "safetensors" else None
        kind = noted or _FORMATS.get(summary.framework or "")
        prefix = select.removesuffix(".") + "." if select else ""
        chosen: dict[str, exporting.Source] = {}
        for key, source, meaning in _tensors(reader, summary, prefix):
            if layout == "torch" and kind != "pt":
                key, source = _as_in_torch(key, prefix, source, meaning)
            if (name := renamer(key)) in chosen:
                raise ArgumentError(f"Two tensors would both be exported as {brief(name)}. Rename one.")
            if name is not None:
                wanted = dtype if dtype and source.dtype in FLOATS else source.dtype
                chosen[name] = exporting.Source(source.shape, wanted, source.read)
        if not chosen:
            parts = sorted({key.partition(".")[0] for key in reader.tensors})
            raise CheckpointError(
                f"{reader.path} has no tensors under {select!r}. Its parts are {brief(parts)}."
            )
        return exporting.export(
            chosen,
            destination,
            max_shard_bytes=max_shard_bytes,
            overwrite=overwrite,
            metadata={"format": kind if kind and layout == "saved" else "pt"},
            progress=progress,
        )


def _check_apart(reader: store.Reader, destination: Path) -> None:
    place = files.open_folder(destination).locate()
    if reader.format == "safetensors" and place in (reader.path, files.split(reader.path)[0].locate()):
        raise ArgumentError(f"{place} is what is being read. Export elsewhere.")


def _tensors(
    reader: store.Reader, summary: Summary, prefix: str
) -> Iterator[tuple[str, sources.Source, Meaning]]:
    """Yield each tensor under a prefix, but for random state. Of tensors that differed, take rank 0's."""
    for key in (*reader.tensors, *reader.per_rank):
        if not key.startswith(prefix):
            continue
        meaning = summary.keys.get(key) or (meaning_of(reader, key) if key in reader.tensors else Meaning())
        if meaning.random:
            continue
        if key in reader.tensors:
            yield key.removeprefix(prefix), sources.Stored(reader, key), meaning
        elif isinstance(own := reader.read_rank(key, 0), np.ndarray):
            yield key.removeprefix(prefix), sources.InMemory(own), meaning


def _as_in_torch(
    key: str, prefix: str, source: sources.Source, meaning: Meaning
) -> tuple[str, sources.Source]:
    if meaning.optimizer is not None or meaning.within is not None:
        return key, source
    if meaning.position and meaning.position.startswith(prefix):
        key = meaning.position.removeprefix(prefix)
    *layers, last = key.split(".")
    layers = [layer for layer in layers if layer not in ("params", "batch_stats")]
    name = ".".join([*layers, _STATISTICS.get(names.neutral(last)) or neutral_name(last)])
    ndim, has_heads = len(source.shape), bool(layers) and layers[-1] in _ATTENTION
    if last not in ("kernel", "w") and not (last == "bias" and (meaning.dims or has_heads)):
        return name, source
    # Without its layer, as in a Linen dict, only the name tells heads from a convolution's window.
    have = meaning.dims or names.guess_dims(key, ndim, None, 2 if has_heads and ndim == 3 else ndim)
    if have is None or len(have) != ndim:
        return name, source
    # In PyTorch a transposed convolution has its inputs first, and is flipped.
    features = ("in", "out") if meaning.flipped or meaning.transposed else ("out", "in")
    # A depthwise kernel lacks the inputs' dimension, which then has size 1.
    want = ("out",) if last == "bias" else (*features, *sorted(set(have) - set(features)))
    shape = tuple(
        math.prod(n for n, x in zip(source.shape, have, strict=True) if x == label) for label in want
    )
    source = sources.Rearranged(source, have, shape, want)
    if meaning.transposed and not meaning.flipped:
        source = sources.Flipped(source, range(2, len(shape)))
    return name, source
