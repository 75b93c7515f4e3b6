"""Checking that ranks have a dataset in one order before each takes its share of it with `shard`.

A shuffle draws a new order for each pass over it, from a state that TensorFlow does not show. So ranks
compare its seeds, and how many passes have begun.
"""

import contextlib
import secrets
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import tensorflow as tf

from distcore.cluster import current_infeed
from distcore_tensorflow import _private_datasets, patches
from distcore_tensorflow.datasets import is_by_chance, kind_of, steps_of


@attrs.define
class _Order:
    """What decides the order in which one step of a dataset gives its examples."""

    seeds: Any
    passes: int = 0
    drawn: int = 0
    """How many seeds it had drawn before its latest pass, if that has been read."""
    is_counted: bool = attrs.field(default=True, repr=False)
    """False once `repeat` or a `tf.function` may have begun passes of their own."""


class _Begun(threading.local):
    orders: tuple[_Order, ...] = ()
    """Those of the passes that a per-process source has begun on this thread since it was last asked."""


_begun = _Begun()
_orders: weakref.WeakKeyDictionary[tf.data.Dataset, _Order] = weakref.WeakKeyDictionary()


def watching(source: Any, shares: int) -> Callable[[], int]:
    """Return a function whose checksum is the same on all ranks while their shares cannot overlap.

    Its first result also covers the datasets that a source of another kind, such as a generator, has begun.
    """
    orders = _before_sharding(source, shares) if isinstance(source, tf.data.Dataset) else []
    is_first = True

    def checksum() -> int:
        nonlocal is_first
        begun, _begun.orders, is_first = _begun.orders if is_first else (), (), False
        return zlib.crc32(repr([orders, begun]).encode())

    return checksum


@contextlib.contextmanager
def counting_passes(world_size: int) -> Iterator[None]:
    """Return the scope in which passes over datasets are counted."""

    def begin(original: Callable[..., Any], dataset: tf.data.Dataset) -> Any:
        steps, hosts = steps_of(dataset), current_infeed().num_infeed_hosts
        is_counted = tf.executing_eagerly() and "RepeatDataset" not in map(kind_of, steps)
        shared = _before_sharding(dataset, hosts if hosts > 1 else world_size)
        for step in filter(_reshuffles, steps):
            order = _order_of(step)
            if not order.is_counted and tf.executing_eagerly() and any(order is each for each in shared):
                order.drawn = _private_datasets.seeds_drawn(step)
            order.passes += 1
            order.is_counted &= is_counted
        _begun.orders += tuple(shared) if hosts > 1 else ()
        return original(dataset)

    def pass_on(original: Callable[..., Any], spec: Any, value: tf.data.Dataset) -> Any:
        for step in filter(_reshuffles, steps_of(value)):
            _order_of(step).is_counted = False
        return original(spec, value)

    with patches.BEGINNING_A_PASS.wrapping(begin), patches.PASSING_A_DATASET.wrapping(pass_on):
        yield


def _before_sharding(dataset: tf.data.Dataset, shares: int) -> list[_Order]:
    """Return the orders of the steps that come before a dataset is cut into so many shares."""
    cuts = [step for step in steps_of(dataset) if kind_of(step) == "ShardDataset" and shares > 1]
    cuts = [
        cut for cut in cuts if tf.get_static_value(_private_datasets.settings_of(cut)["num_shards"]) == shares
    ]
    in_order = not cuts or not tf.executing_eagerly() or dataset.options().deterministic is not False
    orders = []
    for step in (step for cut in cuts for step in steps_of(cut)):
        if is_by_chance(step, in_order):
            orders.append(_Order(secrets.token_hex()))
        elif kind_of(step) == "ShuffleDataset":
            orders.append(_order_of(step))
    return orders


def _reshuffles(step: tf.data.Dataset) -> bool:
    is_shuffle = kind_of(step) == "ShuffleDataset"
    return is_shuffle and _private_datasets.settings_of(step)["reshuffle_each_iteration"] is not False


def _order_of(shuffle: tf.data.Dataset) -> _Order:
    if shuffle not in _orders:
        settings = _private_datasets.settings_of(shuffle)
        _orders[shuffle] = _Order(
            [tf.get_static_value(settings[n]) for n in ("seed", "seed2", "buffer_size")]
        )
    return _orders[shuffle]
