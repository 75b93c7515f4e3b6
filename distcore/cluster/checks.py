"""Checks of the fields of a cluster and its jobs. Each error starts with the field's name."""

import contextlib
import numbers
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import attrs

from distcore.cluster.address import Address
from distcore.errors import ClusterError, offer
from distcore.reading import brief

MAX_PROCESSES = 1 << 20
_MAX_ADDRESS_CHARACTERS = 300

_SYNONYMS = {
    "parameter_server": "ps",
    "server": "ps",
    "chief": "worker",
    "trainer": "worker",
    "gpu": "gpus_per_replica",
    "cpu": "cpus_per_replica",
    "tpu": "tpus_per_replica",
    "count": "replicas",
    "task": "replicas",
    "host": "targets",
    "address": "targets",
    "addresses": "targets",
}

Validator = Callable[[Any, Any, Any], None]


def as_integer(value: Any) -> Any:
    """Turn NumPy's integers into Python's, and leave anything else for a validator to refuse."""
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


def check_count(name: str, value: object, least: int = 0, most: int = MAX_PROCESSES) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ClusterError(f"{name} is {brief(value)}. Give a whole number from {least} to {most}.")


def suggest(name: object, valid: Collection[str]) -> str:
    """Suggest a valid name as `offer` does, but also for a synonym, and ignoring case."""
    word = str(name)[:100].lower()
    meant = _SYNONYMS.get(word) or _SYNONYMS.get(word.removesuffix("s"))
    return offer(meant if meant in valid else word, valid)


def changed(value: Any, default: Any) -> dict[str, Any]:
    """Return the arguments of an attrs value that differ from those of `default`."""
    return {
        field.alias: getattr(value, field.name)
        for field in attrs.fields(type(value))
        if field.eq and getattr(value, field.name) != getattr(default, field.name, attrs.NOTHING)
    }


def describe(value: Any, default: Any) -> str:
    """Return a ``repr`` that shows only those arguments."""
    return f"{type(value).__name__}({', '.join(f'{k}={v!r}' for k, v in changed(value, default).items())})"


def check_choice(name: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise ClusterError(f"{name} is {brief(value)}. {suggest(value, valid)}")


def address(text: str) -> Address:
    """Read ``HOST:PORT``. A host with characters that no name can have is refused before any look-up."""
    if len(text) > _MAX_ADDRESS_CHARACTERS:
        raise ClusterError(f"{brief(text)} is too long for an address. Write HOST:PORT.")
    parsed = Address.parse(text.strip())
    if not re.fullmatch(r"[\w.:%-]+", parsed.host):
        raise ClusterError(
            f"{parsed.host!a:.100} is not a host name or address. Give one host, without spaces."
        )
    return parsed


def count(least: int = 0, most: int = MAX_PROCESSES) -> Validator:
    return lambda _, field, value: check_count(field.alias, value, least, most)


def choice(valid: Collection[str]) -> Validator:
    return lambda _, field, value: check_choice(field.alias, value, valid)


def instance(kinds: Any, remedy: str) -> Validator:
    def check(_: Any, field: Any, value: Any) -> None:
        if not isinstance(value, kinds):
            raise ClusterError(f"{field.alias} is {brief(value)}. {remedy}")

    return check


text = instance(str, "Give a string.")
flag = instance(bool | None, "Give true or false, or leave it out.")


@contextlib.contextmanager
def prefixing(prefix: str) -> Iterator[None]:
    """Start the message of any `ClusterError` with a prefix that says where the bad value came from."""
    try:
        yield
    except ClusterError as error:
        raise ClusterError(f"{prefix}{error}") from None
