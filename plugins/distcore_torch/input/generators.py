"""PyTorch's default generators, as the core keeps them alike on all ranks."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from distcore.backend import Generator
from distcore_torch import patches


def default_generators(device: torch.device) -> dict[str, Generator]:
    """Return those that unseeded calls draw from: Python's, NumPy's and PyTorch's."""
    on_cpu = wrap(torch.default_generator)._replace(
        module=torch, seeder="manual_seed", shuffles=("randperm",)
    )
    found = {**Generator.of_host(), "torch": on_cpu}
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


@functools.cache
def share_sampler_order() -> None:
    """Give a shuffling DataLoader in a per-process source the same order on all ranks, as `randperm` has."""
    patches.RANDOM_SAMPLER.install(lambda native: functools.partialmethod(_shuffled_alike, native))


def _shuffled_alike(sampler: Any, native: Callable[[Any], Iterator[int]]) -> Iterator[int]:
    indices = native(sampler)
    if sampler.generator is None and not sampler.replacement:  # It draws its seed with the first index.
        yield from Generator.shuffle_alike(
            "torch", lambda _: list(itertools.islice(indices, 1)), len(sampler)
        )
    yield from indices
