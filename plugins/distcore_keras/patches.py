"""Every patch of Keras, and how to apply one to a single object. They were tested on Keras 3.16."""

import weakref
from collections.abc import Callable
from typing import Any

from distcore.backend import Patch

# Of classes, for the whole process

APPLY = tuple(
    Patch(
        f"keras:optimizers.{name}.apply",
        "An optimizer's state has to be stored where its parameters are, whenever the optimizer is made.",
        parameters="self grads trainable_variables",
        used_by="keras:Optimizer.apply_gradients",
    )
    for name in ("Optimizer", "LossScaleOptimizer")
)
ADD_SLOT = Patch(
    "keras:Optimizer.add_variable_from_reference",
    "The slot of a sharded parameter is made in shards, so that it never takes its whole size.",
    parameters="self reference_variable name initializer",
    used_by="keras:Optimizer.add_optimizer_variables",
)
ASSIGN_ADD = Patch(
    "keras:Variable.assign_add",
    "Keras reads, adds and assigns, which loses what other workers add on a parameter server meanwhile.",
    parameters="self value",
)
MOMENTS = Patch(
    "keras:layers.BatchNormalization._moments",
    "Batch statistics have to be those of the global batch, without its padding.",
    parameters="self inputs mask",
    used_by="keras:layers.BatchNormalization.call",
)
END_PROGRESS = Patch(
    "keras.callbacks:ProgbarLogger.on_epoch_end",
    "The progress bar fails on an epoch without steps, as when a feed resumes after its last batch.",
    parameters="self epoch logs",
)
BEGIN_EPOCH = Patch(
    "keras.src.trainers.epoch_iterator:EpochIterator._enumerate_iterator",
    "Keras takes the first epoch's length for that of all, but a resumed feed's first is shorter.",
    parameters="self",
    used_by="keras.src.trainers.epoch_iterator:EpochIterator.__iter__",
)
NEW_SEED_GENERATOR, NEXT_SEED = (
    Patch(f"keras:random.SeedGenerator.{name}", "Random draws have to differ by row, and else agree.")
    for name in ("__init__", "next")
)

# Of single objects

FIT, EVALUATE, PREDICT = (
    Patch(f"keras:Model.{name}", "It takes sharded batches, and one rank writes each file.", parameters=names)
    for name, names in {"fit": "self x y batch_size", "evaluate": "self x y", "predict": "self x"}.items()
)
MAKE_FUNCTION = {
    kind: Patch(
        f"keras:Model.make_{kind}_function",
        "Each step has to run on the global batch.",
        parameters="self force",
        used_by=f"keras:Model.{user}",
    )
    for kind, user in {"train": "fit", "test": "evaluate", "predict": "predict"}.items()
}
END_OF_PASS = Patch(
    "keras:Model._get_metrics_result_or_logs",
    "All ranks have to end an epoch after the same batch, and a resumed one may have none.",
    parameters="self logs",
    used_by="keras:Model.fit",
)
EXPORT = Patch("keras:Model.export", "A sharded model is saved whole.", parameters="self filepath")
BUILD = (
    Patch("keras:Layer.build", "A layer that is built late needs rank 0's weights, on its own device."),
    Patch("keras:Layer._maybe_build", "It builds layers without `build`.", used_by="keras:Layer.__call__"),
)
ADD_WEIGHT = Patch("keras:Layer.add_weight", "A weight that is made after sharding has no layout.")
CALL = Patch("keras:Layer.call", "A layer that is placed on a device computes there.")
UPDATE_STEP = Patch(
    "keras:Optimizer.update_step",
    "An update runs on the parameter server that has the variable.",
    parameters="self gradient variable learning_rate",
)


class ObjectPatches:
    """Patched methods of single objects, whose classes and saved forms stay the same. It keeps none alive."""

    def __init__(self) -> None:
        self._was_own: weakref.WeakKeyDictionary[Any, dict[str, bool]] = weakref.WeakKeyDictionary()

    def __contains__(self, owner: Any) -> bool:
        return owner in self._was_own

    def wrap(self, owner: Any, patch: Patch, around: Callable[..., Any]) -> None:
        """Have one object's method call ``around(original, ...)``."""
        patch.find()
        name = patch.target.rpartition(".")[2]
        self._was_own.setdefault(owner, {})[name] = name in vars(owner)
        vars(owner)[name] = Patch.wrapper(getattr(owner, name), around)

    def restore(self, owner: Any) -> None:
        """Put back an object's methods."""
        for name, was_own in self._was_own.pop(owner, {}).items():
            method = vars(owner).pop(name, None)
            if was_own and method is not None:
                vars(owner)[name] = method.__wrapped__

    def close(self) -> list[Any]:
        """Put back all methods, and return the objects that had them."""
        for owner in (owners := list(self._was_own)):
            self.restore(owner)
        return owners
