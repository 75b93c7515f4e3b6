"""Making sure that ranks have the same global batch, by comparing digests."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distcore.backend import Training
from distcore.comm.group import first_difference
from distcore.control import threads
from distcore.control.checks import Call
from distcore.control.checks.description import describe
from distcore.errors import ArgumentError

_REMEDY = (
    "A global batch is the same on all ranks. Seed its source alike on all of them, or pass rt.shard_batches "
    "a function that reads each process's own share."
)


def require_same(training: Training, name: str, fields: Mapping[str, Any]) -> None:
    """Raise unless all ranks have these fields. On the thread that trains, this aligns the generators."""
    network, ops = training.network, training.ops
    if network.checks is None:
        return
    digests = {path: training.digest(value) for path, value in fields.items()}
    if ops.is_tracing():
        _require_same_in_trace(training, name, fields, digests)
    elif not threads.is_owner_thread():
        training.alignment.note_input_thread()
        if (other := network.checks.digest_log.differs(training.digest(digests))) is not None:
            low, high = sorted((other, network.rank))
            raise ArgumentError(f"{name}: the batch differs between rank {low} and rank {high}. {_REMEDY}")
    else:
        _compare(name, training.alignment.poll(name, digests))


def _compare(name: str, said: list[Any] | None) -> None:
    if found := said and first_difference(said):
        raise ArgumentError(f"{name}: {found[0]} differs between rank 0 and rank {found[1]}. {_REMEDY}")


def _require_same_in_trace(
    training: Training, name: str, fields: Mapping[str, Any], digests: dict[str, int]
) -> None:
    ops, checker = training.ops, training.network.checker()
    if checker is None:
        return
    traced = [(path, each) for path, field in fields.items() for each in training.traced_fingerprints(field)]
    if not all(ops.is_tensor(each) and ops.is_traced(each) for each in fields.values()):
        checker.check(describe(name, (("digest of the batch", training.digest(digests)),)))
    if not traced:
        return

    def check(inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        found: dict[str, list[int]] = {}
        for (path, _), values in zip(traced, inputs, strict=True):
            found.setdefault(path, []).append(training.digest(values))
        said = checker.poll(name, found)
        _compare(name, said and [each[0] for each in said])

    with Call(checker, name) as call:
        call.describe(())
        ops.on_host(call.hosted(check), [each for _, each in traced], lambda shape: (0,))
