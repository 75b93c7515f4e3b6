"""Random draws, which differ between the rows of different ranks and otherwise agree.

Outside a model, PyTorch's generators hold the program's stream, which all ranks share. Inside, they hold a
stream of this rank's rows. Its seed says so, and says how to get back to a shared stream. An activation
checkpoint restores a generator with its seed, so a recomputation draws what the first pass drew.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.rows.calls import by_name
from distcore_torch.rows.scope import mixes_rows

WHOLE_BATCH, OWN_ROWS, COMMON = 0x5D15, 0x5D16, 0x5D17
"""The top 16 bits of a seed inside a model that was given `Rows`, this rank's own tensors, or all ranks'."""
_LOW = 2**32
"""The CPU's generator uses only the bits below this. The next 16 hold the shard."""
_STEP = 0x9E3779B9

FACTORIES = (torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal)
DROPOUTS = {
    getattr(functional, name)
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
}
_SAMPLERS = """
    rand_like randn_like randint_like bernoulli multinomial poisson binomial _standard_gamma _sample_dirichlet
    bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_ dropout dropout_ rrelu
    gumbel_softmax fractional_max_pool2d fractional_max_pool3d kaiming_uniform_
"""
_LAYERS = {
    *(functional.scaled_dot_product_attention, functional.multi_head_attention_forward),
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
}
DRAWS = {*FACTORIES, *DROPOUTS, *_LAYERS} | {
    getattr(namespace, name)
    for name in _SAMPLERS.split()
    for namespace in (torch, Tensor, functional, torch.nn.init)
    if hasattr(namespace, name)
}
"""The functions that may draw."""

common_draws = 0
"""How many draws inside models all ranks were to have alike."""


def mark() -> int:
    """Return the top bits of the current seed."""
    return int(torch.default_generator.initial_seed() >> 48)


def is_in_model() -> bool:
    """Whether the generators hold a stream that a model's call has opened."""
    return mark() in (WHOLE_BATCH, OWN_ROWS, COMMON)


class RowStream:
    """From its making until `close`, the generators hold a stream of one shard of the batch."""

    def __init__(self, kind: int, shard: int, copies: Any = None) -> None:
        """With `copies`, the ranks that have the same rows, take the first one's seed."""
        with _private.outside_transforms():
            self._before = _states()
            with _private.unseen():
                shared = torch.randint(_LOW, (), device="cpu")
            self._moved_on = torch.default_generator.get_state()
            if copies is not None:
                with copies.routine():
                    (shared,) = copies.fastest([shared]).broadcast([shared], 0)
            _seed(_encode(kind, shard, int(shared)))
            self._fresh = _states()

    def close(self, drew: bool = False) -> None:
        """Give the program its stream back, moved on by one draw if anything was drawn, however much."""
        with _private.unseen(), _private.outside_transforms():
            drew = drew or not all(map(torch.equal, self._fresh, _states()))
        for generator, state in zip(_generators(), self._before, strict=False):
            generator.set_state(state)
        if drew:
            torch.default_generator.set_state(self._moved_on)


def drops_out(module: torch.nn.Module) -> bool:
    """Whether this is a dropout layer that does something."""
    return "Dropout" in type(module).__name__ and bool(getattr(module, "p", True))


@contextlib.contextmanager
@untraced
def for_rows(shard: int, kind: int = WHOLE_BATCH, drew: bool = True) -> Iterator[None]:
    """Return a scope that draws for this rank's rows. With `drew`, a rank without any moves on too."""
    stream = None if mark() in (WHOLE_BATCH, OWN_ROWS) else RowStream(kind, shard)
    try:
        yield
    finally:
        if stream is not None:
            stream.close(drew)


def call_on_whole(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on tensors that all ranks have alike, so that it draws the same on each."""
    global common_draws
    if func not in DRAWS or mark() != WHOLE_BATCH or not may_draw(func, args, kwargs):
        return func(*args, **kwargs)
    common_draws += 1
    mixes_rows()
    shard, own = divmod(torch.default_generator.initial_seed() % 2**48, _LOW)
    shared = (own - _STEP * (shard + 1)) % _LOW
    _seed(shared)
    try:
        return func(*args, **kwargs)
    finally:
        _seed(_encode(WHOLE_BATCH, shard, (shared * 1664525 + 1013904223) % _LOW))


def may_draw(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of one of `DRAWS` has its draws switched on."""
    if func in DROPOUTS:
        given = by_name(func, args, kwargs)
        return bool(given.get("training", True) and given.get("p", 1))
    if func is functional.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if func in _LAYERS:  # Their only float is the dropout's probability.
        return any(type(arg) is float and arg > 0 for arg in args)
    return True


def _encode(kind: int, shard: int, shared: int) -> int:
    return kind << 48 | shard << 32 | (shared + _STEP * (shard + 1)) % _LOW


def _generators() -> list[torch.Generator]:
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def _states() -> list[Tensor]:
    return [generator.get_state() for generator in _generators()]


def _seed(seed: int) -> None:
    for generator in _generators():
        generator.manual_seed(seed)
