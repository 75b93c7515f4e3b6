"""Looking into the steps of a `tf.data` pipeline, through TensorFlow's private API."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import tensor_pb2
from tensorflow.python.data.ops import structured_function

_SEEDS_OF_A_PASS = 2


def without_sizes(spec: tf.TypeSpec) -> tf.TypeSpec:
    """Return the spec of a dense, ragged or sparse tensor that has as many dimensions, of any sizes."""
    return spec._with_tensor_ranks_only()


def settings_of(dataset: tf.data.Dataset) -> dict[str, Any]:
    """Return what the last step of a dataset was given, mostly by the names of its arguments."""
    return {name.lstrip("_"): value for name, value in vars(dataset).items() if "variant" not in name}


def seeds_drawn(shuffle: tf.data.Dataset) -> int:
    """Return how many seeds a shuffle has drawn for its passes so far.

    Only a saved iterator shows that, and a new one draws seeds itself. Restoring it with the earlier count
    puts them back.
    """
    options = tf.data.Options()
    options.experimental_warm_start = False  # It must read no examples.
    options.experimental_optimization.inject_prefetch = False
    types, shapes = shuffle._flat_types, shuffle._flat_shapes
    with tf.device("CPU:0"):
        iterator = tf.raw_ops.AnonymousIteratorV3(output_types=types, output_shapes=shapes)
        tf.raw_ops.MakeIterator(dataset=shuffle.with_options(options)._variant_tensor, iterator=iterator)
        state = tf.raw_ops.SerializeIterator(resource_handle=iterator, external_state_policy=1)
        # Further entries follow for each place in the buffer, which are not needed once it counts as empty.
        own, buffer = _opened(state[0]), _opened(state[1])
        drawn = _change(own, b"epoch_num_random_samples", lambda count: count - _SEEDS_OF_A_PASS)
        _change(buffer, b"num_elements", tf.zeros_like)
        state = tensor_pb2.TensorProto(
            dtype=tf.variant.as_datatype_enum,
            tensor_shape=tf.TensorShape([2]).as_proto(),
            variant_val=[own, buffer],
        )
        tf.raw_ops.DeserializeIterator(resource_handle=iterator, serialized=_parsed(state))
    return int(drawn)


def _opened(variant: tf.Tensor) -> Any:
    """Return the entry of a saved iterator that a scalar holds. It is stored after its length."""
    content = tensor_pb2.TensorProto.FromString(tf.io.serialize_tensor(variant).numpy()).tensor_content
    start = next(place for place, byte in enumerate(content, 1) if byte < 0x80)
    return tensor_pb2.VariantTensorDataProto.FromString(content[start:])


def _change(entry: Any, name: bytes, change: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Change one of an entry's numbers, which are compressed into one tensor, and return the new one."""
    _, *names = entry.metadata.split(b"@@")
    numbers = tf.raw_ops.UncompressElement(
        compressed=_parsed(entry.tensors[0]),
        output_types=[tf.int64] * len(names),
        output_shapes=[[]] * len(names),
    )
    changed = numbers[names.index(name)] = change(numbers[names.index(name)])
    compressed = tf.raw_ops.CompressElement(components=numbers)
    entry.tensors[0].ParseFromString(tf.io.serialize_tensor(compressed).numpy())
    return changed


def _parsed(variants: Any) -> tf.Tensor:
    return tf.io.parse_tensor(variants.SerializeToString(), tf.variant)


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Return the datasets that one is made from. A reader of files is made from a dataset of their names."""
    held = (leaf for value in vars(dataset).values() for leaf in tf.nest.flatten(value))
    return list({id(each): each for each in held if isinstance(each, tf.data.Dataset)}.values())


def functions_of(dataset: tf.data.Dataset) -> list[Any]:
    """Return the concrete functions of the last step of a dataset."""
    wrapper = structured_function.StructuredFunctionWrapper
    return [value.function for value in vars(dataset).values() if isinstance(value, wrapper)]
