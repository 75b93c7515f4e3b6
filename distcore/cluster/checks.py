"""Checks of the fields of a cluster and its jobs. Each error starts with the field's name."""

import contextlib
import numbers
from collections.abc import Callable, Collection, Iterator
from typing import Any

from distcore.errors import ClusterError, offer
from distcore.reading import brief

MAX_PROCESSES = 1 << 20

Validator = Callable[[Any, Any, Any], None]


def as_integer(value: Any) -> Any:
    """Turn NumPy's integers into Python's, and leave anything else for a validator to refuse."""
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


def check_count(name: str, value: object, least: int = 0, most: int = MAX_PROCESSES) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ClusterError(f"{name} is {brief(value)}. Give a whole number from {least} to {most}.")


def check_choice(name: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise ClusterError(f"{name} is {brief(value)}. {offer(value, valid)}")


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
    """Say where the value came from that a `ClusterError` complains of."""
    try:
        yield
    except ClusterError as error:
        raise ClusterError(f"{prefix}{error}") from None
