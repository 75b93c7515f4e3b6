"""From a checkpoint to a Hugging Face model, without a framework or a job."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal

import attrs
import numpy as np

from distcore.backend.checkpoints import Dims
from distcore.checkpoint import store
from distcore.checkpoint.state import conversion, names, sources
from distcore.checkpoint.state.conversion import Misfit, Side, TransposeKernel
from distcore.checkpoint.state.flattening import Flattened, Flattening, check_option
from distcore.checkpoint.state.meaning import Meaning, StateSummary, meaning_of
from distcore.checkpoint.state.names import Rename
from distcore.checkpoint.state.translation import BOXED
from distcore.checkpoint.store import exporting, files
from distcore.checkpoint.store.exporting import DEFAULT_SHARD_BYTES
from distcore.checkpoint.store.files import Path
from distcore.checkpoint.store.huggingface import FRAMEWORKS, SUFFIX
from distcore.checkpoint.store.problems import brief
from distcore.checkpoint.store.progress import Progress, silent
from distcore.checkpoint.translators import Translator
from distcore.errors import ArgumentError, CheckpointError, offer
from distcore.parameters import neutral_name
from distcore.tensors.dtypes import FLOATS

LAYOUTS = ("saved", "torch")

_FORMATS = {framework: name for name, framework in FRAMEWORKS.items()}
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
    flattened: Flattened | None = None,
    transpose_kernel: TransposeKernel | None = None,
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
        flattened: As for `load`, with `layout`. Its globs match the exported names, before `rename`.
        transpose_kernel: Likewise.
    """
    options = ExportOptions(
        select, rename, layout, dtype, max_shard_bytes, overwrite, progress, flattened, transpose_kernel
    )
    return write(path, destination, options)


@attrs.frozen
class ExportOptions:
    """The arguments of `export`."""

    select: str = ""
    rename: Rename = None
    layout: str = "saved"
    dtype: str | None = None
    max_shard_bytes: int = DEFAULT_SHARD_BYTES
    overwrite: bool = False
    progress: Progress = silent
    flattened: Flattened | None = None
    transpose_kernel: TransposeKernel | None = None

    def __attrs_post_init__(self) -> None:
        check_option(self.flattened)
        conversion.check_transpose_kernel(self.transpose_kernel)
        if self.layout not in LAYOUTS:
            raise ArgumentError(f"layout is {self.layout!r:.40}. {offer(self.layout, LAYOUTS)}")
        if self.dtype is not None and self.dtype not in FLOATS:
            raise ArgumentError(f"dtype is {self.dtype!r:.40}. {offer(self.dtype, FLOATS)}")


def write(
    path: Path, destination: Path, options: ExportOptions, translator: Translator | None = None
) -> list[str]:
    """Export a checkpoint. With its model's translator, a folder becomes what that library saves."""
    if options.rename is not None or files.open_folder(destination).split()[1].endswith(SUFFIX):
        translator = None
    with store.open_checkpoint(path) as reader:
        reader.check_files()
        _check_apart(reader, destination)
        summary = StateSummary.of(reader)
        noted = reader.meaning.get("format") if reader.format == "safetensors" else None
        kind = noted or _FORMATS.get(summary.framework or reader.framework or "")
        chosen = _chosen(reader, summary, options, converts=options.layout == "torch" and kind != "pt")
        documents = translator.documents(options.dtype) if translator else {}
        written = exporting.export(
            {
                name: exporting.ExportedTensor(source.shape, _dtype(source, options.dtype), source.read)
                for name, source in (translator.to_files(chosen) if translator else chosen).items()
            },
            destination,
            max_shard_bytes=options.max_shard_bytes,
            overwrite=options.overwrite,
            metadata={"format": kind if kind and options.layout == "saved" else "pt"},
            progress=options.progress,
        )
    with files.open_folder(destination) as folder:
        for name, text in documents.items():
            if options.overwrite or folder.size(name) is None:
                folder.put(name, [text])
    return written


def _chosen(
    reader: store.Reader, summary: StateSummary, options: ExportOptions, converts: bool
) -> dict[str, sources.Source]:
    if converts and reader.format == "Keras":
        raise CheckpointError(
            f"{reader.path} numbers each layer's weights and does not say what they are, so they cannot be "
            "given PyTorch's layouts. Load it into its model, and export that with export_model."
        )
    prefix = options.select.removesuffix(".") + "." if options.select else ""
    found = _tensors(reader, summary, prefix)
    tensors = _converted(reader, found, prefix, options) if converts else (each[:2] for each in found)
    renamer, chosen = names.renamer(options.rename), {}
    for key, source in tensors:
        if (name := renamer(key)) in chosen:
            raise ArgumentError(f"Two tensors would both be exported as {brief(name)}. Rename one.")
        if name is not None:
            chosen[name] = source
    if not chosen:
        parts = sorted({key.partition(".")[0] for key in reader.tensors})
        raise CheckpointError(
            f"{reader.path} has no tensors under {options.select!r}. Its parts are {brief(parts)}."
        )
    return chosen


def _converted(
    reader: store.Reader,
    found: Iterable[tuple[str, sources.Source, Meaning]],
    prefix: str,
    options: ExportOptions,
) -> Iterator[tuple[str, sources.Source]]:
    """Yield tensors under PyTorch's names, in its layouts, and with flattened images in its order."""
    tensors, pairs, doubts = [], [], {}
    for key, saved, meaning in found:
        key = key.removesuffix(BOXED) if reader.format == "Orbax" else key
        name, source, have, want = _as_in_torch(key, prefix, saved, meaning)
        if meaning.dims is None and have and "window0" in have:
            flag, is_ordinary = conversion.stated_kind(options.transpose_kernel, name, key)
            if flag is not None:
                dims = (*have[:-2], "out", "in") if flag else have
                meaning = attrs.evolve(meaning, dims=dims, flipped=flag, transposed=True)
                name, source, have, want = _as_in_torch(key, prefix, saved, meaning)
            elif not is_ordinary and reader.framework != "tensorflow":
                doubts[name] = conversion.transposed_doubt(name)
        tensors.append((name, source))
        if meaning.optimizer is None:
            pairs.append((Side(key, saved.shape, have, False), Side(name, source.shape, want, False)))
    flattening = Flattening(pairs, options.flattened)
    for name, source in tensors:
        try:
            if doubt := doubts.get(name) or flattening.doubts.get(name):
                raise Misfit(doubt)
            yield name, flattening.applied(source, name)
        except Misfit as problem:
            raise CheckpointError(f"Cannot export {reader.path}: {brief(name)} {problem}.") from None


def _dtype(source: sources.Source, wanted: str | None) -> str:
    return wanted if wanted and source.dtype in FLOATS else source.dtype


def _check_apart(reader: store.Reader, destination: Path) -> None:
    place = files.open_folder(destination).locate()
    source = (reader.path, files.open_folder(reader.path).split()[0].locate())
    is_beside = reader.format == "safetensors" and place in source
    if is_beside or (place == reader.path and place.endswith(SUFFIX)):
        raise ArgumentError(f"{place} is what is being read. Export elsewhere.")


def _tensors(
    reader: store.Reader, summary: StateSummary, prefix: str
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
) -> tuple[str, sources.Source, Dims | None, Dims | None]:
    """Return the name and the tensor, and what its dimensions mean before and after if that is known."""
    if meaning.optimizer is not None or meaning.within is not None:
        return key, source, None, None
    if meaning.position and meaning.position.startswith(prefix):
        key = meaning.position.removeprefix(prefix)
    *layers, last = key.split(".")
    layers = [layer for layer in layers if layer not in ("params", "batch_stats")]
    name = ".".join([*layers, _STATISTICS.get(names.neutral(last)) or neutral_name(last)])
    ndim, has_heads = len(source.shape), bool(layers) and layers[-1] in _ATTENTION
    if last not in ("kernel", "w") and not (last == "bias" and (meaning.dims or has_heads)):
        return name, source, meaning.dims, meaning.dims
    # Without its layer, as in a Linen dict, only the name tells heads from a convolution's window.
    have = meaning.dims or names.guess_dims(key, ndim, None, 2 if has_heads and ndim == 3 else ndim)
    if have is None or len(have) != ndim:
        return name, source, None, None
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
    return name, source, have, want
