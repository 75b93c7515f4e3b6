"""PyTorch's default generators, as the core keeps them alike on all ranks, and a dataset's own."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from distcore.backend.checkpoints import Opaque
from distcore.backend.draws import HOST, Generator, derive_seed, host_generator, shuffle_alike
from distcore_torch import patches
from distcore_torch.rows.guards import generators_in


def default_generators(device: torch.device) -> dict[str, Generator]:
    """Return those that unseeded calls draw from: Python's, NumPy's and PyTorch's."""
    on_cpu = wrap(torch.default_generator)._replace(
        module=torch, seeder="manual_seed", shuffles=("randperm",), watch=_Watch
    )
    found = {**HOST, "torch": on_cpu}
    if device.type == "cuda":
        torch.cuda.init()
        found["torch_cuda"] = wrap(torch.cuda.default_generators[device.index])
    return found


def wrap(generator: torch.Generator) -> Generator:
    """Describe one of PyTorch's generators to the core."""
    return Generator(
        lambda: bytes(generator.get_state().numpy().data),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        generator.manual_seed,
    )


def generators_of(*owners: Any) -> list[Generator]:
    """Return the generator objects that datasets or functions hold, or that their code names."""
    return list(map(_wrap_any, _objects_of(*owners)))


def named_generators(*owners: Any) -> dict[str, Generator]:
    """Return the same by their places and kinds, for those whose seeds may differ from run to run."""
    return {f"{n} {type(each).__name__}": _wrap_any(each) for n, each in enumerate(_objects_of(*owners))}


def draws_of(loader: DataLoader[Any]) -> Opaque | None:
    """Describe the generator objects of a loader's dataset and `collate_fn` for a checkpoint."""
    found = _objects_of(loader.dataset, loader.collate_fn)
    if not found:
        return None
    # The order in which they are found varies between runs, and their seeds do not.
    found.sort(key=lambda each: (type(each).__name__, _wrap_any(each).get()))
    # Workers draw from copies, while the sampler runs ahead of the loop.
    here = _objects_of(loader.collate_fn) if loader.num_workers else found
    named = {f"{n} {type(x).__name__}": _wrap_any(x) for n, x in enumerate(found) if x in here}

    def put(states: dict[str, bytes]) -> None:
        for name in named.keys() & states.keys():
            named[name].put(states[name])

    return Opaque(lambda: {name: each.get() for name, each in named.items()}, put, random=True, local=True)


def _objects_of(*owners: Any) -> list[Any]:
    datasets = list(owners)
    for each in datasets:
        if type(each).__module__.startswith("torch."):  # Such as a Subset.
            datasets += [each.dataset] if hasattr(each, "dataset") else getattr(each, "datasets", ())
    holder = torch.nn.Module()
    vars(holder).update({f"dataset{i}": each for i, each in enumerate(datasets)})
    return list(filter(_is_own, generators_in(holder)))


def _is_own(generator: Any) -> bool:
    methods: Any = random.getstate, np.random.get_state
    is_global = generator is torch.default_generator or any(generator is each.__self__ for each in methods)
    return not (is_global or isinstance(generator, random.SystemRandom))


def _wrap_any(generator: Any) -> Generator:
    return wrap(generator) if isinstance(generator, torch.Generator) else host_generator(generator)


@contextlib.contextmanager
def drawing_for_share(generators: list[Generator], share: int) -> Iterator[None]:
    """Return a scope in which generators that all ranks have seeded alike draw other numbers for each share.

    They are alike again afterwards, since the loop may use them too. One that has not drawn is as it was.
    """
    before = [each.get() for each in generators]
    for each, state in zip(generators, before, strict=True):
        each.seed(derive_seed(state, share))
    fresh = [each.get() for each in generators]
    try:
        yield
    finally:
        for each, state, unused in zip(generators, before, fresh, strict=True):
            if each.get() == unused:
                each.put(state)
            else:
                each.seed(derive_seed(state))


@contextlib.contextmanager
def drawing_at(generators: list[Generator], *place: Any) -> Iterator[None]:
    """Return a scope in which generators draw by their states and a place, and which leaves no trace."""
    before = [each.get() for each in generators]
    for each, state in zip(generators, before, strict=True):
        each.seed(derive_seed(state, *place))
    try:
        yield
    finally:
        for each, state in zip(generators, before, strict=True):
            each.put(state)


class _Watch(TorchFunctionMode):
    """Reports this thread's draws from the default generators."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is None and _draws(name := getattr(func, "__name__", "")):
            self._tell(f"PyTorch's {name}")
        return func(*args, **kwargs)


@functools.cache
def _draws(name: str) -> bool:
    operator: Any = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, each).tags for each in overloads)


@functools.cache
def share_sampler_order() -> None:
    """Give a shuffling DataLoader in a per-process source the same order on all ranks, as `randperm` has."""
    patches.RANDOM_SAMPLER.install(lambda native: functools.partialmethod(_shuffled_alike, native))


def _shuffled_alike(sampler: Any, native: Callable[[Any], Iterator[int]]) -> Iterator[int]:
    indices = native(sampler)
    if sampler.generator is None and not sampler.replacement:  # It draws its seed with the first index.
        yield from shuffle_alike("torch", lambda _: list(itertools.islice(indices, 1)), len(sampler))
    yield from indices
