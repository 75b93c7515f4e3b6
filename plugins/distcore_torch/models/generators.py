"""PyTorch's default generators, as the core keeps them alike on all ranks."""

import torch

from distcore.backend import Generator


def default_generators(device: torch.device) -> dict[str, Generator]:
    """Return those that unseeded calls draw from: Python's, NumPy's and PyTorch's."""
    on_cpu = _wrap(torch.default_generator)._replace(
        module=torch, seeder="manual_seed", shuffles=("randperm",)
    )
    found = {**Generator.of_host(), "torch": on_cpu}
    if device.type == "cuda":
        torch.cuda.init()
        found["torch_cuda"] = _wrap(torch.cuda.default_generators[device.index])
    return found


def _wrap(generator: torch.Generator) -> Generator:
    return Generator(
        lambda: bytes(generator.get_state().numpy().data),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        generator.manual_seed,
    )
