"""What the structure of a `tf.data.Dataset` proves about the examples that each rank reads."""

import os
import re
import socket
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from distcore.backend import Training
from distcore_keras.adapter import Evidence
from distcore_tensorflow import _private, _private_datasets

_IN_MEMORY = ("TensorDataset", "TensorSliceDataset", "RangeDataset", "RandomDataset")
_READS_FILES = re.compile("File|Record|TextLine|CSV|Dataset$")
"""Matches the types of op that may read a file, of which each host may have its own under one name."""
_RANDOM = re.compile("Random|Rng|Multinomial|Normal|Shuffle|Sampl")
_RANDOM_STATES = ("seed_generator_state", "StateVar")
"""In the names of the variables of Keras's and TensorFlow's generators."""
_SEEDS = ("seed", "seed2")


class _Unproved(Exception):
    """The dataset has something that cannot be compared between ranks."""


def evidence(training: Training, dataset: tf.data.Dataset) -> Evidence:
    """See `Adapter.evidence`."""
    try:
        if sources := _sharded_sources(dataset, training.network.world_size, training.network.rank):
            in_order = dataset.options().deterministic is not False
            return Evidence(before_sharding=training.digest([list(_order(s, in_order)) for s in sources]))
        return Evidence(whole=training.digest(list(_contents(dataset))))
    except _Unproved:
        return Evidence()


def is_a_share(dataset: Any) -> bool:
    """Whether this is a dataset that comes from one on which `shard` was called."""
    return isinstance(dataset, tf.data.Dataset) and "ShardDataset" in map(kind_of, steps_of(dataset))


def _sharded_sources(dataset: tf.data.Dataset, size: int, rank: int) -> list[tf.data.Dataset]:
    """Return the datasets from which all the examples come by ``shard(size, rank)``, or none."""
    settings, inputs = _private_datasets.settings_of(dataset), _private_datasets.inputs_of(dataset)
    if kind_of(dataset) == "ShardDataset":
        return inputs if (settings["num_shards"], settings["index"]) == (size, rank) else []
    found = [_sharded_sources(each, size, rank) for each in settings.get("data_inputs", inputs)]
    # What is zipped with a share, such as the numbers of `enumerate`, only adds to its examples.
    return [each for some in found for each in some] if all(found) or kind_of(dataset) == "ZipDataset" else []


def _contents(dataset: tf.data.Dataset) -> Iterator[Any]:
    """Yield everything that decides which examples a dataset has, other than its random state."""
    for step in steps_of(dataset):
        yield _describe(step, _SEEDS)
        functions = _private_datasets.functions_of(step)
        ops = _op_types(functions)
        if any("PyFunc" in op for op in ops) or not (
            _private_datasets.inputs_of(step) or kind_of(step) in _IN_MEMORY
        ):
            raise _Unproved
        if any(map(_READS_FILES.search, ops)):
            yield socket.gethostname(), os.getcwd()


def _order(dataset: tf.data.Dataset, in_order: bool) -> Iterator[Any]:
    """Yield everything that decides the order of a dataset's examples, which must not depend on chance."""
    has_random_values = False
    for step in steps_of(dataset):
        yield _describe(step, ())
        functions = _private_datasets.functions_of(step)
        has_random_values |= any(_RANDOM.search(op) or "PyFunc" in op for op in _op_types(functions))
        # A map leaves each example in its place. Any other function chooses examples by their values.
        chooses_at_random = (
            has_random_values and functions and kind_of(step) not in ("MapDataset", "ParallelMapDataset")
        )
        if chooses_at_random or is_by_chance(step, in_order):
            raise _Unproved


def is_by_chance(step: tf.data.Dataset, in_order: bool) -> bool:
    """Whether a step has no seed, or lets its threads race. `in_order` is the dataset's default for that."""
    settings = _private_datasets.settings_of(step)
    is_unseeded = all(name in settings and tf.get_static_value(settings[name]) == 0 for name in _SEEDS)
    return is_unseeded or settings.get("deterministic") in (("false",) if in_order else ("false", "default"))


def steps_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Return a dataset and all that it is made from, sources first."""
    steps = [*(step for each in _private_datasets.inputs_of(dataset) for step in steps_of(each)), dataset]
    return list({id(step): step for step in steps}.values())


def kind_of(step: tf.data.Dataset) -> str:
    """Return the name of the last step of a dataset, such as ``ShuffleDataset``."""
    return type(step).__name__.lstrip("_").removesuffix("V2")


def _describe(step: tf.data.Dataset, left_out: tuple[str, ...]) -> list[Any]:
    """Return the settings of one step, the code of its functions, and the values that they capture."""
    if any(
        isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(step.element_spec)
    ) and not _private_datasets.inputs_of(step):
        raise _Unproved
    settings = [
        value
        for name, value in _private_datasets.settings_of(step).items()
        if name not in (*left_out, "name")
    ]
    found = [kind_of(step), *map(_comparable, tf.nest.flatten(settings))]
    for function in _private_datasets.functions_of(step):
        if any(tensor.dtype == tf.variant for tensor in function.captured_inputs):
            raise _Unproved
        found += map(_code, _private.definitions_in(function.inference_fn))
        found += [_comparable(tensor) for tensor in function.captured_inputs]
        found += [v.numpy() for v in function.variables if not any(n in v.name for n in _RANDOM_STATES)]
    return found


def _comparable(value: Any) -> Any:
    if not isinstance(value, tf.Tensor):
        return value if isinstance(value, str | int | float) else None
    if value.dtype in (tf.string, tf.variant):
        return tf.io.serialize_tensor(value).numpy()
    return None if value.dtype == tf.resource else value.numpy()


def _op_types(functions: list[Any]) -> set[str]:
    definitions = (each for f in functions for each in _private.definitions_in(f.inference_fn))
    return {node.op for definition in definitions for node in definition.node_def}


def _code(definition: Any) -> list[Any]:
    """Return a function's ops without their seeds, and without names, which count through the process."""
    nodes = [*definition.signature.input_arg, *definition.node_def]
    places = {node.name: str(place) for place, node in enumerate(nodes)}

    def numbered(name: str) -> str:
        node, _, output = name.lstrip("^").partition(":")
        return f"{places[node]}:{output}"

    code: list[Any] = [numbered(definition.ret[result.name]) for result in definition.signature.output_arg]
    for node in definition.node_def:
        code += [node.op, *map(numbered, node.input)]
        for name, value in sorted(node.attr.items()):
            if not (name in _SEEDS or name.startswith("_") or value.HasField("func") or value.list.func):
                code.append(value.SerializeToString(deterministic=True))
    return code
