"""Presenting another library's checkpoint under the names and in the layouts of what it is loaded into."""

import functools
import re
from collections.abc import Callable, Iterable

from distcore.checkpoint.state import sources
from distcore.checkpoint.state.values import join
from distcore.checkpoint.state.walk import Walk
from distcore.checkpoint.store import Box, Reader, TensorInfo, files
from distcore.checkpoint.store.huggingface import read_config
from distcore.checkpoint.store.progress import Progress, silent
from distcore.checkpoint.store.reader import Fill
from distcore.checkpoint.translation.translator import Origin, Translator
from distcore.errors import ArgumentError

BOXED = ".value"
"""Orbax ends the name of a Flax variable with this."""

_PRETRAINED = re.compile(r"(model|pytorch_model)(\.\w+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?")


class Translated(Reader):
    """A reader with the user's renaming applied, and then that of each model's library."""

    def __init__(self, reader: Reader, rename: Callable[[str], str | None], walk: Walk) -> None:
        super().__init__(reader._folder, reader.path)
        self.format, self.framework, self.id = reader.format, reader.framework, reader.id
        self._reader = reader
        names = _new_names(
            [*reader.tensors, *reader.values], rename, walk if reader.format == "Orbax" else None
        )
        self.values = {name: reader.values[key] for name, key in names.items() if key in reader.values}
        stored = {key: sources.Stored(reader, key) for key in reader.tensors if key not in reader.aliases}
        self._sources: dict[str, sources.Source] = {
            name: stored[reader.aliases.get(key, key)] for name, key in names.items() if key in reader.tensors
        }
        self._translators = translators_in(walk)
        for prefix, translator in self._translators.items():
            origin = _origin(reader)
            inside = {n: self._sources.pop(join(prefix, n)) for n in _within(prefix, self._sources)}
            self._sources |= {join(prefix, n): x for n, x in translator.from_files(inside, origin).items()}
        first = {id(source): name for name, source in reversed(self._sources.items())}
        self.aliases = {name: first[id(x)] for name, x in self._sources.items() if first[id(x)] != name}
        infos = {id(source): reader.tensors[key] for key, source in stored.items()}
        self.tensors = {
            name: infos.get(id(source)) or TensorInfo(source.shape, source.dtype)
            for name, source in self._sources.items()
        }

    def or_optional(self, may_lack: Callable[[str], bool]) -> Callable[[str], bool]:
        """Extend a test for what files may lack to the tensors that a model's library lets them lack."""
        return lambda name: (
            may_lack(name)
            or any(
                each.is_optional(own)
                for prefix, each in self._translators.items()
                for own in _within(prefix, [name])
            )
        )

    def verify(self, progress: Progress = silent) -> list[str]:
        return self._reader.verify(progress)

    def _locate(self, key: str, box: Box) -> Fill:
        return functools.partial(self._sources[key].read, box)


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


def _new_names(
    keys: list[str], rename: Callable[[str], str | None], unbox_for: Walk | None
) -> dict[str, str]:
    """Return the key for each name."""
    found: dict[str, str] = {}
    for key in keys:
        if (name := rename(key)) is None:
            continue
        if not isinstance(name, str):
            raise ArgumentError(f"rename gives {name!r:.100} for {key!r}. Return a string or None.")
        if unbox_for is not None and name not in unbox_for.items:
            name = name.removesuffix(BOXED)
        if found.setdefault(name, key) != key:
            raise ArgumentError(f"rename gives {name!r} for both {found[name]!r} and {key!r}.")
    return found


def _origin(reader: Reader) -> Origin:
    folder, name = files.split(reader.path)
    with folder:
        config = read_config(folder) if reader.format in ("safetensors", "torch.save") else {}
    is_pretrained = _PRETRAINED.fullmatch(name) or name == config.get("transformers_weights")
    return Origin(reader.path, reader.format, config if config and is_pretrained else None)
