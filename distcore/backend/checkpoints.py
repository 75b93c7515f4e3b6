"""A framework's side of checkpoints: what its objects hold, and the memory of its tensors.

A backend only describes. Naming, matching, converting between frameworks and all file access are the core's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from distcore.backend.sharding import Sharding
from distcore.sharding.tiled import Tiling
from distcore.tensors import Tensor
from distcore.variables.wrapper import Placement

__all__ = [
    "PENDING",
    "Backup",
    "Cell",
    "Checkpoints",
    "Dims",
    "Moment",
    "Node",
    "Opaque",
    "OptimizerState",
    "Parts",
    "Past",
    "Slot",
    "window",
]

Dims: TypeAlias = tuple[str, ...]
"""What each dimension of a layer's tensor means: "in", "out", or "window0" and so on for a convolution.

Neighbours with one label are a single dimension, in row-major order. A label that is left out has size 1.
"""

Moment: TypeAlias = Literal["first", "second", "max_second", "momentum", "steps"]
"""The optimizer state that means the same in every framework."""

PENDING = "pending_grad"
"""How the name of a slot begins that holds a gradient which no step has used yet."""

Backup: TypeAlias = Callable[[], Callable[[], Any]]
"""Called before a load changes anything. It returns a function that puts things back as they are then."""


def window(count: int) -> Dims:
    """Return the labels of a convolution's spatial dimensions."""
    return tuple(f"window{dim}" for dim in range(count))


@attrs.frozen(eq=False)
class Cell:
    """How a checkpoint reads and replaces one tensor of a model or an optimizer."""

    get: Callable[[], Any]
    """Returns the tensor or `Tiled` as it is stored, if possible without copying it."""
    put: Callable[[Any], Any]
    """Takes a value that is laid out as `get`'s, and returns the object to put in the loaded nest."""
    identity: Hashable | None = None
    """Equal for cells that are tied. Optimizers name their parameters by it."""
    in_place: bool = False
    """Whether the core writes into the tensor's own memory. `put` then gets it once all ranks are done."""
    dims: Dims | None = None
    flipped: bool = False
    """Whether it is a kernel whose window is applied back to front, as in the gradient of a convolution."""
    transposed: bool = False
    """Whether it is the kernel of a transposed convolution. One that is `flipped` need not say so."""
    position: str | None = None
    """Its path within the model by the order of layers, if the framework numbers them in its own way."""
    random: bool = False
    """Whether it is the state of a random generator."""
    local: bool = False
    """Whether it means nothing to other frameworks."""
    any_shape: "Opaque | None" = None
    """Receives a saved tensor of another shape, if the cell can take its size from a checkpoint."""
    backup: Backup | None = None
    """For a cell that has no values yet. The core keeps those of any other."""

    @property
    def is_mutable(self) -> bool:
        """Whether loading it changes an object of the target, and does not only make a new one."""
        return self.in_place or self.identity is not None


@attrs.frozen(eq=False)
class Opaque:
    """State that is read and replaced as a whole: any nest of plain values and tensors."""

    get: Callable[[], Any]
    put: Callable[[Any], Any]
    """Returns the object to put in the loaded nest."""
    kind: str | None = None
    """If set, only state of the same kind is loaded into it."""
    random: bool = False
    local: bool = False
    may_fail: bool = False
    """Whether `Parts.settle` gives it to the program's own code, which may refuse it after the tensors."""
    backup: Backup | None = None
    """Needed if giving `put` what `get` gave before would not undo a load."""
    optional: bool = False
    """Whether a checkpoint may lack it."""


@attrs.frozen(eq=False)
class Parts:
    """A container. Its children are `Node`s, or anything else that a state may hold."""

    children: Mapping[str, Any]
    """By their dotted paths within it. An empty path adds nothing to the name."""
    rebuild: Callable[[dict[str, Any]], Any]
    """Takes the loaded children, and returns the object to put in the loaded nest. It must not fail."""
    settle: Callable[[], Any] | None = None
    """Called after all `put`s, for what needs several children or the loaded tensors."""


@attrs.frozen(eq=False)
class Slot:
    """A tensor that an optimizer keeps for one parameter, or a count of its steps."""

    name: str
    """The framework's own, the same for every parameter."""
    cell: Cell
    parameter: int | str | None = None
    """A position in `OptimizerState.parameters`, or else the end of the parameter's dotted path."""
    moment: Moment | None = None
    scale: Callable[[int | None], float] | None = None
    """What the moment has been multiplied by, given the number of steps if that is known."""
    schedules: bool = False
    """Whether it is a count of steps that a schedule goes by, and so must not start again."""


@attrs.frozen
class Past:
    """What a checkpoint has for an optimizer, in terms of the one that is being loaded."""

    same_kind: bool
    """Whether an optimizer of the same framework and class saved it."""
    trained: Sequence[Hashable]
    """The identities of the parameters that it trained, and of those that the checkpoint lacks.

    They are in its order if the framework is the same, and else in that of the state.
    """
    slots: Callable[[int], Mapping[str, tuple[tuple[int, ...] | None, str]]]
    """From a parameter's position to the shape and dtype of each slot. None is the parameter's own shape."""
    position: Callable[[int], int | None]
    """From a parameter's position to the one that it had in the saved optimizer."""


class OptimizerState(ABC):
    """Access to one optimizer's state during one save or load."""

    kind: str
    """The name of its class."""
    lazy: bool = False
    """Whether a parameter has no slots until it is first updated."""
    rule: str = ""
    """The update rule, where it is known and several share one `kind` and the same slots."""
    partitioned: bool = False
    """Whether each parameter's slots are on only some ranks, whole. `slots` then has this rank's."""

    def parameters(self) -> Sequence[Hashable]:
        """Return the identities of the parameters, if the optimizer knows them."""
        return ()

    def holds(self, parameter: int) -> bool:
        """Whether this rank keeps the slots of a parameter."""
        return True

    def groups(self) -> Mapping[str, range]:
        """Return the positions of the parameters that each of some `others` has the settings for."""
        return {}

    def is_scheduled_by(self, other: Any) -> bool:
        """Whether an object keeps settings for the groups, by their order."""
        return False

    def pending(self) -> list[tuple[int, str]]:
        """Return notes on the parameters, by position, whose gradients this rank holds for the next step."""
        return []

    def include(self, found: Collection[tuple[int, str]]) -> None:  # noqa: B027
        """Before a save, add to `slots` what is `pending` on any rank. All ranks call this."""

    def backup(self) -> Callable[[], Any]:
        """Return a function that undoes what `prepare` is about to do to the optimizer itself."""
        return lambda: None

    def prepare(self, past: Past) -> None:  # noqa: B027
        """Get ready to load. From now on `slots` has those that the optimizer will need."""

    @abstractmethod
    def slots(self) -> Sequence[Slot]:
        """Return the slots."""

    @abstractmethod
    def others(self) -> Mapping[str, Cell | Opaque]:
        """Return all other state. What is `local` there is loaded only into an optimizer of the same kind."""

    @abstractmethod
    def finish(self) -> Any:
        """Return the object to put in the loaded nest, after `put` has been called on all that was loaded."""


Node: TypeAlias = Cell | Opaque | Parts | OptimizerState


class Checkpoints(ABC):
    """The optional part "checkpoints" of a backend. A *shard* here is one of a tensor's storage."""

    def __init__(self, sharding: Sharding, placement: Placement) -> None:
        self.sharding = sharding
        self.placement = placement
        self.ops = sharding.ops

    @abstractmethod
    def open(self, node: Any) -> Node | None:
        """Describe one of the framework's tensors, variables, models, optimizers, generators or containers.

        Return None for anything else. This must not communicate, nor change the object.
        """

    def translators(self, node: Any) -> Mapping[str, Any]:
        """Return a `Translator` for each model in a node whose library's files need one, by its path."""
        return {}

    @classmethod
    def generators(cls) -> Mapping[str, Opaque]:
        """Return the framework's global random generators, whose states are plain values."""
        return {}

    @classmethod
    def shuffling_generators(cls) -> Mapping[str, Opaque]:
        """Return those of `generators` from which the framework's input pipelines draw their order."""
        return {}

    @classmethod
    def generators_of(cls, source: Any) -> Mapping[str, Opaque]:
        """Return the generators that one of the framework's input pipelines has to itself."""
        return {}

    @classmethod
    def draws_of(cls, source: Any) -> Opaque | None:
        """Return, as one, the generator objects that the program's code in such a pipeline draws from."""
        return None

    @classmethod
    def prepare_pass(cls, source: Any, number: int) -> bool:
        """Make one of the framework's input pipelines begin its next pass as it would that of some number.

        Return whether it would have had workers that keep their state from the passes before.
        """
        return False

    def unpack(self, value: Any) -> tuple[Tensor, Tiling | None]:
        """Return the native tensor behind what `Cell.get` gave, and its layout unless it is ordinary."""
        return self.placement.unpack(value)

    def shards(self, native: Tensor, tiling: Tiling | None) -> list[Tensor]:
        """Return the memory of each local device, in the order of their ids. Padding may be left out."""
        return [native] if tiling is None else self.sharding.shards(native, tiling.storage_spec)

    def host(self, shard: Tensor) -> np.ndarray:
        """Return an array over a CPU shard's memory, or a copy of any other."""
        return self.ops.view(shard) if self.ops.on_cpu(shard) else self.ops.to_numpy(shard)

    def upload(self, shard: Tensor, array: np.ndarray) -> None:
        """Overwrite a shard of a cell that is `in_place` and not on the CPU."""
        self.ops.write(shard, self.ops.from_numpy(array, shard))

    def build(self, shards: Sequence[np.ndarray], like: Tensor, tiling: Tiling | None) -> Tensor:
        """Return a tensor laid out as another, over aligned arrays that nothing else uses."""
        if tiling is None:
            return self.ops.from_numpy(shards[0], like)
        return self.sharding.from_shards(shards, tiling.storage_spec)
