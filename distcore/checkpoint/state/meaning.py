"""What the manifest records about each key and the state as a whole. The manual specifies it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
from attrs.validators import deep_iterable, instance_of, optional

from distcore.backend.checkpoints import Dims
from distcore.checkpoint.state import structure
from distcore.checkpoint.store import Reader
from distcore.checkpoint.store.problems import DamagedError, brief
from distcore.errors import CheckpointError

VERSION = 1

_TEXTS = deep_iterable(instance_of(str), instance_of(tuple))


def _text() -> Any:
    return attrs.field(default=None, validator=optional(instance_of(str)))


def _flag() -> Any:
    return attrs.field(default=False, validator=instance_of(bool))


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def _finite(instance: Any, field: Any, value: Any) -> None:
    if type(value) not in (int, float) or abs(value) > 1e308 or math.isnan(value):
        raise ValueError(f"{field.name} is not a finite number")


def _spans(instance: Any, field: Any, value: Any) -> None:
    if not all(type(key) is str and list(map(type, ends)) == [int, int] for key, ends in value.items()):
        raise ValueError(f"{field.name} does not give two positions for each key")


@attrs.frozen(kw_only=True)
class Meaning:
    """What one key is. See `Cell`, `Opaque` and `Slot` for the fields that they share with this."""

    model: bool = _flag()
    """Whether it belongs to one of the framework's models."""
    dims: Dims | None = attrs.field(default=None, converter=_tupled, validator=optional(_TEXTS))
    flipped: bool = _flag()
    transposed: bool = _flag()
    position: str | None = _text()
    kind: str | None = _text()
    random: bool = _flag()
    single: bool = _flag()
    """Whether the job had this random state only once: in its one process, or as a global tensor."""
    local: bool = _flag()
    within: str | None = _text()
    """The key of the value that refers to this tensor."""
    optimizer: str | None = _text()
    slot: str | None = _text()
    parameter: int | None = attrs.field(default=None, validator=optional(instance_of(int)))
    """A position in `OptimizerRecord.parameters`."""
    moment: str | None = _text()
    scale: float = attrs.field(default=1.0, validator=_finite)

    def document(self) -> dict[str, Any] | None:
        """Return the fields that are set."""
        values = ((field, getattr(self, field.name)) for field in attrs.fields(Meaning))
        found = {f.name: list(v) if isinstance(v, tuple) else v for f, v in values if v != f.default}
        return found or None


@attrs.frozen
class OptimizerRecord:
    """One optimizer of the state."""

    kind: str = attrs.field(validator=instance_of(str))
    parameters: tuple[tuple[str, ...], ...] = attrs.field(
        converter=_tupled, validator=deep_iterable(_TEXTS, instance_of(tuple))
    )
    """The keys of each parameter: several if it is tied, and none if it is not in the state."""
    lazy: bool = _flag()
    rule: str = attrs.field(default="", validator=instance_of(str))
    groups: Mapping[str, Sequence[int]] = attrs.field(factory=dict, validator=_spans)
    """For the settings of each parameter group, by their key: its start and stop in `parameters`."""


@attrs.frozen
class StateSummary:
    """The state as a whole."""

    framework: str | None = _text()
    optimizers: Mapping[str, OptimizerRecord] = attrs.field(
        factory=dict, validator=deep_iterable(instance_of(str))
    )
    keys: Mapping[str, Meaning] = attrs.field(factory=dict)
    """Of the keys that are not stored as tensors of their own: aliases, values and per-rank state."""
    containers: Sequence[structure.SavedContainer] = ()
    """The last is the state itself. The first release recorded none."""

    def document(self) -> dict[str, Any]:
        """Return it as a plain value."""
        optimizers = {
            name: {"kind": each.kind, "parameters": list(map(list, each.parameters)), "lazy": each.lazy}
            | {field: value for field in ("rule", "groups") if (value := getattr(each, field))}
            for name, each in self.optimizers.items()
        }
        keys = {key: found for key, meaning in self.keys.items() if (found := meaning.document())}
        found = {"state": VERSION, "framework": self.framework, "optimizers": optimizers, "keys": keys}
        return found | {"containers": list(map(list, self.containers))}

    def meaning(self, reader: Reader, key: str) -> Meaning:
        """Return the meaning of any key."""
        is_stored = key in reader.tensors and key not in reader.aliases
        return meaning_of(reader, key) if is_stored else self.keys.get(key, _NOTHING)

    @classmethod
    def of(cls, reader: Reader) -> Self:
        """Read it back. Files of other origin have an empty one."""
        found = reader.meaning
        if reader.format != "distcore" or not isinstance(found, dict) or "state" not in found:
            return cls()
        if found["state"] != VERSION:
            raise CheckpointError(
                f"{reader.path} describes its state in version {brief(found['state'])}, and this distcore "
                f"reads version {VERSION}. Upgrade distcore."
            )
        try:
            optimizers = {name: _built(OptimizerRecord, each) for name, each in found["optimizers"].items()}
            keys = {key: _built(Meaning, each) for key, each in found["keys"].items()}
            return cls(found["framework"], optimizers, keys, structure.parse(found.get("containers", [])))
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise _damaged(reader, "the state", error) from None


def meaning_of(reader: Reader, key: str) -> Meaning:
    """Return the meaning of a stored tensor."""
    info = reader.tensors[key]
    try:
        return _NOTHING if info.meaning is None else _built(Meaning, info.meaning)
    except (TypeError, ValueError, AttributeError) as error:
        raise _damaged(reader, brief(key), error) from None


_NOTHING = Meaning()
_FIELDS = {kind: set(attrs.fields_dict(kind)) for kind in (Meaning, OptimizerRecord)}


def _built(kind: Any, document: dict[str, Any]) -> Any:
    """Later versions may add fields, which this one passes over."""
    known = _FIELDS[kind]
    return kind(**{name: value for name, value in document.items() if name in known})


def _damaged(reader: Reader, what: str, error: Exception) -> DamagedError:
    reason = brief(str(error.args[0]) if error.args else "")
    return DamagedError(
        f"The manifest in {reader.path} is damaged: the meaning of {what} is invalid: {reason}."
    )
