"""Choosing a starting plan that fits a memory budget."""

import glob
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from distcore.errors import PlanError
from distcore.parallel.fsdp import FSDP_MIN_ELEMENTS
from distcore.parallel.keys import UNSPLIT
from distcore.parameters import Parameter, neutral_name, projection_role
from distcore.plans.memory import MemoryEstimate, layer_of, memory_of
from distcore.plans.plan import Plan
from distcore.sharding.mesh import MAX_DEVICES

MAX_SEARCHED_DEVICES = 1 << 16
MAX_MODEL_AXIS = 64

_SPLIT_BY_INPUT = re.compile(r"down.*|fc_?2|fc_out|w2|wo|linear_?2|dense_4h_to_h|.*embed.*|wte|wpe|shared")
"""The second layer of an MLP takes the split features of the first, and a table is split by its rows."""


def suggest(parameters: Sequence[Parameter], devices: int, budget: int, optimizer: str) -> Plan | None:
    """Return the plan with the least splitting that needs at most ``budget`` bytes a device, if any does."""

    def memory(plan: Plan) -> MemoryEstimate:
        return memory_of(plan, parameters, plan.apply(parameters, devices), optimizer)

    for plan in (Plan(), Plan(fsdp="data")):
        if (needed := memory(plan)).total <= budget:
            return plan
    # Rules shrink what is gathered, but store no less than fsdp does.
    if needed.stored > budget:
        return None
    oversized = {layer for layer, size in needed.gathered.items() if needed.stored + size > budget}
    for plan in _tensor_plans(parameters, devices, oversized):
        try:
            if memory(plan).total <= budget:
                return plan
        except PlanError:  # A pattern reached a layer that it does not suit.
            continue
    return None


def enough_devices(parameters: Sequence[Parameter], too_few: int, budget: int, optimizer: str) -> int | None:
    """Return a small number of devices, above ``too_few``, for which `suggest` finds a plan."""
    enough = too_few * 2
    while enough > MAX_DEVICES or not suggest(parameters, enough, budget, optimizer):
        if enough >= MAX_SEARCHED_DEVICES:
            return None
        too_few, enough = enough, enough * 2
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if suggest(parameters, middle, budget, optimizer):
            enough = middle
        else:
            too_few = middle
    return enough


def _tensor_plans(parameters: Sequence[Parameter], devices: int, oversized: set[str]) -> Iterator[Plan]:
    large = [parameter for parameter in parameters if math.prod(parameter.shape) >= FSDP_MIN_ELEMENTS]
    # What no rule splits is copied along the model axis, so it may take rules for every layer to fit.
    choices = ([parameter for parameter in large if layer_of(parameter) in oversized], large)
    for size in range(2, min(devices, MAX_MODEL_AXIS) + 1):
        if devices % size == 0:
            for chosen in choices:
                rules = dict(filter(None, map(_rule_for, _with_whole_attention(chosen, large, size))))
                yield Plan({"data": -1, "model": size}, rules, fsdp="data")


def _with_whole_attention(chosen: list[Parameter], large: list[Parameter], parts: int) -> list[Parameter]:
    """Return ``chosen`` with every attention projection or with none, since their heads must line up."""
    others = [parameter for parameter in chosen if parameter.head is None]
    if len(others) == len(chosen):
        return chosen
    divides = all(p.shape[p.head[0]] % (p.head[1] * parts) == 0 for p in large if p.head)
    return others + [parameter for parameter in large if parameter.head and divides]


def _rule_for(parameter: Parameter) -> tuple[str, Any] | None:
    use, shape = parameter.uses[0], parameter.shape
    if len(shape) < 2 and neutral_name(use.name) in ("weight", "bias"):  # A bias follows; a norm is small.
        return None
    if use.in_dim is None or use.out_dim is None:
        longest = shape.index(max(shape))
        return _literal(use.path), ["model" if dim == longest else UNSPLIT for dim in range(len(shape))]
    *front, last = layer_of(parameter).split(".")
    is_second = projection_role(last) == "in" or _SPLIT_BY_INPUT.fullmatch(last)
    pattern = ".".join([*("*" if part.isdigit() else _literal(part) for part in front), _literal(last)])
    return pattern, {"in" if is_second else "out": "model"}


def _literal(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in glob.escape(name))
