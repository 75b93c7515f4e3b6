"""Making sure that ranks have the same global batch, by comparing digests."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from distcore import callers
from distcore.agreement import Call
from distcore.agreement.description import describe
from distcore.backend import Training
from distcore.errors import ArgumentError
from distcore.runtime.training.fields import open_node

_REMEDY = (
    "A global batch is the same on all ranks. Seed its source alike on all of them, or pass rt.shard_batches "
    "a function that reads each process's own share."
)


def digest(training: Training, value: Any) -> int:
    """Return 64 bits that depend on all values in a nest. Of an unknown object, only the type counts."""
    state = xxhash.xxh3_64()
    _add(training, state, value)
    return state.intdigest()


def _add(training: Training, state: Any, value: Any) -> None:
    ops = training.ops
    if value is None or isinstance(value, str | bytes | numbers.Number):
        state.update(repr(value).encode())
    elif isinstance(value, np.ndarray | np.generic):
        state.update(f"{value.dtype.str}{value.shape}".encode())
        if value.dtype.hasobject or value.dtype.kind == "T":
            _add(training, state, value.tolist())
        elif value.size:
            state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif ops.is_ragged(value):
        _add(training, state, [value.flat_values, *value.nested_row_splits])
    elif ops.is_tensor(value):
        state.update(f"{tuple(value.shape)}".encode())
        _add(training, state, None if ops.is_traced(value) else training.fingerprint(value))
    elif type(value) in (list, tuple) and all(type(each) in (int, float, str) for each in value):
        state.update(repr(value).encode())
    elif opened := open_node(ops, value):
        for key, child in zip(*opened[:2], strict=False):
            _add(training, state, key)
            _add(training, state, child)
    else:
        # The same file may have another folder on each host.
        state.update(
            os.fsencode(os.path.basename(value) if isinstance(value, os.PathLike) else type(value).__name__)
        )


def require_same(training: Training, name: str, fields: Mapping[str, Any]) -> None:
    """Raise unless all ranks have these fields. On the thread that trains, this aligns the generators."""
    network, ops = training.network, training.ops
    if network.agreement is None:
        return
    digests = {path: digest(training, value) for path, value in fields.items()}
    if ops.is_tracing():
        _require_same_in_trace(training, name, fields, digests)
    elif not callers.is_home():
        training.alignment.note_input_thread()
        if (other := network.agreement.ledger.differs(digest(training, digests))) is not None:
            low, high = sorted((other, network.rank))
            raise ArgumentError(f"{name}: the batch differs between rank {low} and rank {high}. {_REMEDY}")
    else:
        _compare(name, training.alignment.poll(name, digests))


def first_difference(said: list[Mapping[str, Any]]) -> tuple[str, int] | None:
    """Return a path at which some rank's entry is not the first one's, and that rank's place."""
    for place, theirs in enumerate(said):
        for path in (*said[0], *theirs):
            if said[0].get(path) != theirs.get(path):
                return path, place
    return None


def _compare(name: str, said: list[Any] | None) -> None:
    if found := said and first_difference(said):
        raise ArgumentError(f"{name}: {found[0]} differs between rank 0 and rank {found[1]}. {_REMEDY}")


def _require_same_in_trace(
    training: Training, name: str, fields: Mapping[str, Any], digests: dict[str, int]
) -> None:
    ops, party = training.ops, training.network.party()
    traced = {path: each for path, each in fields.items() if ops.is_tensor(each) and ops.is_traced(each)}
    if party is None:
        return
    if len(traced) < len(fields):
        party.check(describe(name, (("digest of the batch", digest(training, digests)),)))
    if not traced or not training.checks_traced_batches():
        return

    def check(inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        said = party.poll(
            name, {path: digest(training, each) for path, each in zip(traced, inputs, strict=True)}
        )
        _compare(name, said and [each[0] for each in said])

    traced = {path: each for path, each in traced.items() if ops.dtype(each) != "string"}
    with Call(party, name) as call:
        call.describe(())
        samples = [each if ops.on_cpu(each) else training.sample(each) for each in traced.values()]
        ops.on_host(call.hosted(check), samples, lambda shape: (0,))
