"""The private parts of Keras that checkpoints need."""

from typing import Any

from keras.src.backend.common import global_state


def global_seed_generator() -> Any:
    """Return the generator of Keras's unseeded random functions, or None if none has been called."""
    return global_state.get_global_attribute("global_seed_generator")


def set_global_seed_generator(generator: Any) -> None:
    """Replace that generator."""
    global_state.set_global_attribute("global_seed_generator", generator)


def rate_of(optimizer: Any) -> Any:
    """Return an optimizer's learning rate as it holds it: a variable, a schedule or a function."""
    return optimizer._learning_rate


def counter_of(optimizer: Any) -> Any:
    """Return the variable that counts an optimizer's calls."""
    return optimizer._iterations
