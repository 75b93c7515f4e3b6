"""PyTorch's default generators, as the core keeps them alike on all ranks."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from distcore.backend.draws import HOST, Generator, shuffle_alike
from distcore_torch import patches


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
