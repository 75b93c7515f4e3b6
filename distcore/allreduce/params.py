"""Choosing an algorithm from the parameters of tf_cnn_benchmarks."""

from collections.abc import Sequence
from typing import Any

import attrs

from distcore.allreduce.algorithm import AllReduceAlgorithm
from distcore.allreduce.algorithms import CopyToDevice, HierarchicalCopy
from distcore.allreduce.algorithms.hierarchical import MACHINES
from distcore.allreduce.algorithms.ring import as_order
from distcore.allreduce.spec import from_spec
from distcore.comm.topology import MAX_DEVICES
from distcore.errors import ArgumentError, offer

DEFAULTS: dict[str, Any] = {
    "all_reduce_spec": "",
    "gpu_indices": "",
    "num_gpus": 1,
    "agg_small_grads_max_bytes": 0,
    "agg_small_grads_max_group": 10,
    "hierarchical_copy": False,
    "network_topology": "dgx1",
    "local_parameter_device": "gpu",
}


@attrs.frozen
class Selection:
    """An algorithm, and how small tensors are aggregated before it. They are if both limits are positive."""

    algorithm: AllReduceAlgorithm
    small_max_bytes: int = DEFAULTS["agg_small_grads_max_bytes"]
    small_max_group: int = DEFAULTS["agg_small_grads_max_group"]


def algorithm_from_params(**params: Any) -> Selection:
    """Choose a spec, else a hierarchical copy, else a copy to one device. Each of them sums.

    The parameters are those of `DEFAULTS`, and None stands for the default.
    """
    given = DEFAULTS | {name: _checked(name, value) for name, value in params.items()}
    if not 1 <= (count := given["num_gpus"]) <= MAX_DEVICES:
        raise ArgumentError(f"num_gpus is {count}. Give a number from 1 to {MAX_DEVICES}.")
    if given["all_reduce_spec"]:
        return Selection(
            from_spec(given["all_reduce_spec"], _order(given["gpu_indices"] or range(count))),
            given["agg_small_grads_max_bytes"],
            given["agg_small_grads_max_group"],
        )
    if given["hierarchical_copy"]:
        return Selection(HierarchicalCopy(_choice(given, "network_topology", MACHINES)))
    if _choice(given, "local_parameter_device", ("gpu", "cpu")) == "gpu":
        return Selection(CopyToDevice(range(count)))
    return Selection(CopyToDevice(on_cpu=True))


def _checked(name: str, value: Any) -> Any:
    if name not in DEFAULTS:
        raise ArgumentError(f"Unknown parameter {name!r:.100}. {offer(name, DEFAULTS)}")
    if value is None:
        return DEFAULTS[name]
    wanted = type(DEFAULTS[name])
    if not isinstance(value, Sequence if name == "gpu_indices" else wanted):
        raise ArgumentError(f"{name} is {value!r:.100}. Give a value of type {wanted.__name__}.")
    return value


def _choice(given: dict[str, Any], name: str, valid: Sequence[str]) -> str:
    if (value := given[name].lower()) not in valid:
        raise ArgumentError(f"Unknown {name} {given[name]!r:.100}. {offer(value, valid)}")
    return value


def _order(indices: str | Sequence[int]) -> tuple[int, ...]:
    try:
        numbers = [int(index) for index in indices.split(",")] if isinstance(indices, str) else indices
    except ValueError:
        raise ArgumentError(
            f"gpu_indices is {indices!r:.100}. Give numbers separated by commas, such as '2,0,1'."
        ) from None
    return as_order(numbers)
