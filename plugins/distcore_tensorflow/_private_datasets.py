"""Looking into the steps of a `tf.data` pipeline, through TensorFlow's private API."""

from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import structured_function


def without_sizes(spec: tf.TypeSpec) -> tf.TypeSpec:
    """Return the spec of a dense, ragged or sparse tensor that has as many dimensions, of any sizes."""
    return spec._with_tensor_ranks_only()


def settings_of(dataset: tf.data.Dataset) -> dict[str, Any]:
    """Return what the last step of a dataset was given, mostly by the names of its arguments."""
    return {name.lstrip("_"): value for name, value in vars(dataset).items() if "variant" not in name}


def state_of_a_new_pass(shuffle: tf.data.Dataset) -> bytes:
    """Return the seeds that a shuffle draws next, in some encoding. That uses them up."""
    types, shapes = shuffle._flat_types, shuffle._flat_shapes
    iterator = tf.raw_ops.AnonymousIteratorV3(output_types=types, output_shapes=shapes)
    tf.raw_ops.MakeIterator(dataset=shuffle._variant_tensor, iterator=iterator)
    state = tf.raw_ops.SerializeIterator(resource_handle=iterator, external_state_policy=1)
    return tf.io.serialize_tensor(state).numpy()


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Return the datasets that one is made from. A reader of files is made from a dataset of their names."""
    held = (leaf for value in vars(dataset).values() for leaf in tf.nest.flatten(value))
    return list({id(each): each for each in held if isinstance(each, tf.data.Dataset)}.values())


def functions_of(dataset: tf.data.Dataset) -> list[Any]:
    """Return the concrete functions of the last step of a dataset."""
    wrapper = structured_function.StructuredFunctionWrapper
    return [value.function for value in vars(dataset).values() if isinstance(value, wrapper)]
