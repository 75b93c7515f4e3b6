"""Presenting another library's checkpoint under the names and in the layouts of what it is loaded into."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from distcore.backend.checkpoints import Cell, window
from distcore.checkpoint.state import sources
from distcore.checkpoint.state.meaning import Meaning
from distcore.checkpoint.state.names import neutral, renamed, stacked_in
from distcore.checkpoint.state.sources import Paired
from distcore.checkpoint.state.walk import Walk
from distcore.checkpoint.store import Box, Reader, TensorInfo, files
from distcore.checkpoint.store.huggingface import read_config
from distcore.checkpoint.store.reader import Fill
from distcore.checkpoint.store.slices import full_box
from distcore.checkpoint.store.values import join
from distcore.checkpoint.translators import Origin, Translator
from distcore.errors import CheckpointError

BOXED = ".value"
"""Orbax ends the name of a Flax variable with this."""

_PRETRAINED = re.compile(r"(model|pytorch_model)(\.\w+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?")
_VECTORS = {1: ("gamma",), 2: ("gamma", "beta"), 4: ("gamma", "beta", "moving_mean", "moving_variance")}
_KERNELS = {1: ("kernel",), 2: ("kernel", "bias")}


class Translated(Reader):
    """A reader with the user's renaming applied, and then that of each model's library."""

    def __init__(self, reader: Reader, rename: Callable[[str], str | None], walk: Walk, backend: str) -> None:
        super().__init__(reader._folder, reader.path)
        self.format, self.framework, self.id = reader.format, reader.framework, reader.id
        self._reader, self._walk = reader, walk
        given = renamed([*reader.tensors, *reader.values], rename)
        keys = {name: given[own] for name, own in renamed(given, self._as_in_target).items()}
        self._refuse_optimizers(keys)
        if self.format == "Keras" and backend != reader.framework:
            keys = self._with_usual_names(keys)
        self.values = {n: reader.values[k] for n, k in keys.items() if k in reader.values}
        stored = {key: sources.Stored(reader, key) for key in reader.tensors if key not in reader.aliases}
        self._sources: dict[str, sources.Source] = {
            name: stored[reader.aliases.get(key, key)] for name, key in keys.items() if key in reader.tensors
        }
        self._translators = translators_in(walk)
        for prefix, translator in self._translators.items():
            inside = {n: self._sources.pop(join(prefix, n)) for n in _within(prefix, self._sources)}
            found = translator.from_files(inside, self._origin)
            self._sources |= {join(prefix, name): source for name, source in found.items()}
        self._sources |= {name: Paired(x) for name, x in self._sources.items() if self._takes_pairs(name, x)}
        meanings = self._layouts(keys, backend) | self._take_objects(rename)
        self.tensors = {
            name: TensorInfo(source.shape, source.dtype, meanings.get(name, Meaning()).document())
            for name, source in self._sources.items()
        }
        plain = {name: id(source) for name, source in self._sources.items() if name not in meanings}
        first = {source: name for name, source in reversed(plain.items())}
        self.aliases = {name: first[source] for name, source in plain.items() if first[source] != name}

    def is_optional(self, name: str) -> bool:
        """Whether a model's library lets its files lack a tensor."""
        models = self._translators.items()
        return any(each.is_optional(own) for prefix, each in models for own in _within(prefix, [name]))

    def check(self, parts: Iterable[tuple[str, Sequence[slice]]]) -> None:
        sources.check((self._sources[key], full_box(self.tensors[key].shape, box)) for key, box in parts)

    def _locate(self, key: str, box: Box) -> Fill:
        return functools.partial(self._sources[key].read, box)

    @functools.cached_property
    def _origin(self) -> Origin:
        folder, name = files.open_folder(self.path).split()
        with folder:
            config = read_config(folder) if self.format in ("safetensors", "torch.save") else {}
        is_pretrained = _PRETRAINED.fullmatch(name) or name == config.get("transformers_weights")
        return Origin(self.path, self.format, config if config and is_pretrained else None)

    def _as_in_target(self, name: str) -> str:
        """Drop what Flax's variables and `torch.compile` add to a name, unless the target has it too."""
        if name in self._walk.items:
            return name
        if self.format == "Orbax":
            return name.removesuffix(BOXED)
        plain = name.replace("_orig_mod.", "")
        return plain if plain in self._walk.items else name

    def _takes_pairs(self, name: str, source: sources.Source) -> bool:
        if source.dtype != "float4_e2m1fn" or source.shape[-1] % 2:
            return False
        cell = self._cells.get(neutral(name))
        return cell is not None and str(cell.get().dtype).endswith("uint8")

    def _refuse_optimizers(self, keys: Mapping[str, str]) -> None:
        """Only Optax names its state after the parameters. Any other would start afresh, unnoticed."""
        for name, optimizer in self._walk.optimizers.items() if self.format != "safetensors" else ():
            if _within(name, keys) and not (self.format == "Orbax" and optimizer.kind == "optax"):
                remedy = (
                    "Put {} in its place, and give what that becomes to its load_state_dict"
                    if self.format == "torch.save"
                    else f"Leave it out of the state, with allow_extra={name!r}"
                )
                raise CheckpointError(
                    f"The optimizer {name!r} cannot be loaded from {self.path}, which does not say which "
                    f"parameter each of its tensors belongs to. {remedy}."
                )

    @functools.cached_property
    def _cells(self) -> dict[str, Cell]:
        """The target's tensors, by their names as all frameworks would spell them."""
        return {
            neutral(spelling): item.node
            for item in self._walk.items.values()
            for name in filter(None, (item.position, item.name))
            for spelling in (name, *stacked_in(name))
            if isinstance(item.node, Cell)
        }

    def _with_usual_names(self, keys: Mapping[str, str]) -> dict[str, str]:
        usual = _usual_names(self._reader)
        found: dict[str, str] = {}
        for name, key in keys.items():
            new = name.removesuffix(key) + usual[key] if key in usual and name.endswith(key) else name
            found[new if neutral(new) in self._cells and new not in keys and new not in found else name] = key
        return found

    def _layouts(self, keys: Mapping[str, str], backend: str) -> dict[str, Meaning]:
        cells = self._cells if self.framework == "tensorflow" != backend else {}
        found = {
            name: _layout_of(self, keys[name], cells[neutral(name)])
            for name in self._sources
            if name in keys and neutral(name) in cells
        }
        return {name: meaning for name, meaning in found.items() if meaning}

    def _take_objects(self, rename: Callable[[str], str | None]) -> dict[str, Meaning]:
        """Give a scheduler, a module's extra state or a ``{}`` its part whole. Mark the tensors in those."""
        meanings = {}
        for key, nest in self._reader.nests().items():
            item = self._walk.items.get(rename(key))  # type: ignore[arg-type]
            if item is None or isinstance(item.node, Cell) or item.name in self.values:
                continue
            if item.name in self._sources:
                if item.is_bare:
                    continue
                self._sources[join(item.name, "tensor")] = self._sources.pop(item.name)
            for name in _within(item.name, self.values):
                del self.values[join(item.name, name)]
            self.values[item.name] = nest()
            for name in _within(item.name, self._sources):
                meanings[join(item.name, name)] = Meaning(within=item.name)
        return meanings


def translators_in(walk: Walk) -> dict[str, Translator]:
    """Return the translator of each outermost model in a state that has one, by the model's name."""
    return {
        join(name, path): translator
        for name, container in walk.containers.items()
        for path, translator in walk.framework.translators(container).items()
    }


def _within(prefix: str, names: Iterable[str]) -> list[str]:
    start = f"{prefix}." if prefix else ""
    return [name.removeprefix(start) for name in names if name.startswith(start)]


def _usual_names(reader: Reader) -> dict[str, str]:
    """Name the weights of standard layers in a Keras file, which numbers them."""
    layers = collections.defaultdict(list)
    for key in reader.tensors:
        layers[key.rpartition(".vars.")[0]].append(key)
    found: dict[str, str] = {}
    for layer, own in layers.items():
        keys = [f"{layer}.vars.{number}" for number in range(len(own))]
        if set(keys) == set(own):
            kinds = _KERNELS if len(reader.tensors[keys[0]].shape) > 1 else _VECTORS
            path, names = _path(layer, reader.meaning), kinds.get(len(keys), ())
            found |= {key: join(path, name) for key, name in zip(keys, names, strict=False)}
    return found


def _path(layer: str, names: Mapping[str, str]) -> str:
    """Attributes stay. A member of ``layers``, and a projection of attention, goes by its name."""
    parts = layer.split(".")
    path: list[str] = []
    for depth, part in enumerate(parts):
        name = names.get(".".join(parts[: depth + 1]))
        if name and depth and parts[depth - 1] == "layers":
            path[-1] = name
        else:
            path.append(name if name and part.endswith("_dense") else part)
    return join(*path)


def _layout_of(reader: Reader, key: str, target: Cell) -> Meaning | None:
    """Return what a saved tensor's dimensions mean, taking it to be of the target's kind of layer."""
    dims = target.dims or ()
    is_kernel = key.rpartition(".")[2] == "kernel" or reader.format == "Keras"
    if not is_kernel or dims.count("in") != 1 or dims.count("out") != 1:
        return None
    if target.flipped or target.transposed:
        return Meaning(dims=(*window(len(dims) - 2), "out", "in"), flipped=True)
    # Keras keeps a depthwise kernel by channel and multiplier, which together are the outputs.
    is_depthwise = len(dims) > 2 and target.get().shape[dims.index("in")] == 1
    return Meaning(dims=(*window(len(dims) - 2), "out" if is_depthwise else "in", "out"))
