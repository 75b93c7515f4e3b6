"""Naming everything in a program's state, and building its like afterwards."""

import copy
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from distcore.backend.checkpoints import Cell, Checkpoints, Node, Opaque, OptimizerState, Parts, Slot
from distcore.backend.generators import global_generators, open_generator
from distcore.checkpoint.state import structure
from distcore.checkpoint.state.places import Place
from distcore.checkpoint.store.values import is_leaf, is_plain, join
from distcore.errors import ArgumentError
from distcore.runtime.training.epochs import Resumable
from distcore.sharding import Tiled
from distcore.sharding.tiled import Tiling
from distcore.tensors import nest
from distcore.variables import VarWrapper

UNCHANGED: Any = object()
"""The result of what has not been loaded."""


@attrs.frozen
class GlobalGenerators:
    """Stands, in a state, for the global random generators of Python, NumPy and the framework."""


@attrs.define(eq=False)
class Item:
    """One tensor or value of the state."""

    name: str
    node: Any
    """A `Cell` or an `Opaque`."""
    in_model: bool = False
    position: str | None = None
    is_bare: bool = False
    """Whether it is a plain value, and not the state of an object."""
    path: structure.Path = ()
    """The keys that lead to it, as text."""
    owner: Any = None
    """What stands there in the state."""
    result: Any = UNCHANGED
    place: Place | None = None


class Walk:
    """A state, taken apart. The slots of its optimizers are left to whoever saves or loads."""

    def __init__(self, framework: Checkpoints, state: Any) -> None:
        self.framework = framework
        self.items: dict[str, Item] = {}
        self.optimizers: dict[str, OptimizerState] = {}
        self.tied: dict[Hashable, list[Item]] = defaultdict(list)
        """The cells by their identities."""
        self.containers: dict[str, Any] = {}
        """The outermost object that has parts under each name."""
        self.structure: list[structure.SavedContainer] = []
        self.settlers: list[Callable[[], Any]] = []
        """See `Parts.settle`."""
        self._state = state
        self._build = self._visit((), state)[0]
        self._ends: dict[str, list[str]] | None = None

    def result(self) -> Any:
        """Return the state with what has been loaded. A dict at the top gets that too."""
        built = self._build()
        if type(self._state) is dict and type(built) is dict:
            self._state.update(built)
        return self._state if built is UNCHANGED else built

    def place(self, item: Item) -> Place:
        """Return the memory of a cell. The first call may communicate, for unusual layouts."""
        if item.place is None:
            item.place = Place(self.framework, item.name, item.node)
        return item.place

    def cell(self, tensor: Any) -> Cell | None:
        """Return the cell of a tensor or a variable, or None for anything else."""
        if isinstance(tensor, np.ndarray | np.generic):
            return _array(tensor)
        if isinstance(tensor, Tiled):
            if tensor.storage is None:
                return Cell(lambda: tensor, lambda _: tensor)
            return _tiled(self.cell(tensor.storage), tensor.tiling, self.framework, None)
        if isinstance(tensor, VarWrapper):
            return self._wrapped(tensor)
        return opened if isinstance(opened := self.framework.open(tensor), Cell) else None

    def parameters(self, optimizer: OptimizerState, slots: Iterable[Slot]) -> dict[int | str, list[Item]]:
        """Return the items of each parameter, by what `Slot.parameter` calls it."""
        found: dict[int | str, list[Item]] = {
            index: self.tied.get(identity, []) for index, identity in enumerate(optimizer.parameters())
        }
        ends = {slot.parameter: slot for slot in slots if isinstance(slot.parameter, str)}
        # The parameters lie under the prefixes at which most of these paths lead to a tensor.
        votes = Counter(prefix for end in ends for prefix in self._prefixes(end))
        most = max(votes.values(), default=0)
        roots = sorted((prefix for prefix, count in votes.items() if count == most), key=len)
        for end in ends:
            items = [self.items[name] for root in roots if (name := join(root, end)) in self.items]
            tied = [each for item in items for each in self.tied.get(item.node.identity, [item])]
            found[end] = list(dict.fromkeys(tied))
        return found

    def slot_item(self, prefix: str, slot: Slot, parameters: Mapping[int | str, list[Item]]) -> Item:
        """Name a slot after its parameter."""
        end = "" if slot.parameter is None else slot.parameter
        if isinstance(end, int) and parameters[end]:
            end = parameters[end][0].name
        return Item(join(prefix, slot.name, end), slot.cell)

    def _prefixes(self, end: str) -> list[str]:
        if self._ends is None:
            self._ends = defaultdict(list)
            for name in (name for name, item in self.items.items() if isinstance(item.node, Cell)):
                parts = name.split(".")
                for cut in range(len(parts) + 1):
                    self._ends[".".join(parts[cut:])].append(".".join(parts[:cut]))
        return self._ends.get(end, [])

    def _visit(self, path: structure.Path, value: Any) -> tuple[Callable[[], Any], str | int]:
        """Return what builds the loaded value, and the value's place in `Container.children`."""
        if len(path) > nest.MAX_DEPTH:
            raise ArgumentError(f"The state is more than {nest.MAX_DEPTH} levels deep, or contains itself.")
        name, is_described = join(*path), isinstance(value, Node)
        try:
            node = value if is_described else self._open(value)
        except ArgumentError as error:
            raise ArgumentError(f"A checkpoint cannot hold {describe(name)}: {error}.") from None
        if name in self.optimizers or (name in self.items and not isinstance(node, Parts)):
            raise ArgumentError(f"Two parts of the state are both named {name!r}. Rename one.")
        if isinstance(node, OptimizerState):
            self.optimizers[name] = node
            return node.finish, structure.object_kind(value)
        if isinstance(node, Parts):
            return self._visit_parts(path, value, node)
        item = self.items[name] = Item(name, node, path=path)
        item.is_bare = not is_described and (is_plain(value) or _is_empty_defaultdict(value))
        if isinstance(node, Cell):
            item.in_model = is_described
            item.position = node.position and join(*path[:-1], node.position)
            if node.identity is not None:
                self.tied[node.identity].append(item)
        else:
            item.owner = value
        kind = structure.object_kind(value) if node.random else _leaf_kind(value, node)
        return (lambda: value if item.result is UNCHANGED and not is_described else item.result), kind

    def _visit_parts(self, path: structure.Path, value: Any, node: Parts) -> tuple[Callable[[], Any], Any]:
        self.containers.setdefault(join(*path), value)
        visited = {key: self._visit((*path, key), child) for key, child in node.children.items()}
        builders = {key: build for key, (build, _) in visited.items()}
        self.settlers += [node.settle] if node.settle else []

        def build() -> Any:
            return node.rebuild({key: x for key, each in builders.items() if (x := each()) is not UNCHANGED})

        # The inside of a model is always described by the model itself.
        if visited and all(isinstance(child, Node) for child in node.children.values()):
            return build, structure.object_kind(value)
        self.structure.append(structure.describe(value, list(visited), [x for _, x in visited.values()]))
        return build, len(self.structure) - 1

    def _open(self, value: Any) -> Node:
        if is_leaf(value):
            return Opaque(lambda: value, lambda new: new)
        if _is_empty_defaultdict(value):
            return Opaque(lambda: value, lambda new: _refilled(value, new))
        if isinstance(value, np.ndarray | np.generic | Tiled | VarWrapper) and (cell := self.cell(value)):
            return cell
        if isinstance(value, GlobalGenerators):
            return Parts(global_generators(self.framework.generators()), lambda _: value)
        if isinstance(value, Resumable):
            return value.parts()
        return self.framework.open(value) or open_generator(value) or _stateful(value) or _container(value)

    def _wrapped(self, wrapper: VarWrapper) -> Cell:
        cell: Any = self.cell(wrapper.raw_var)
        if tuple(cell.get().shape) != wrapper.shape:
            spec = wrapper.spec
            folded = not self.framework.sharding.holds(spec, tuple(map(spec.parts, range(len(spec.dims)))))
            return _tiled(cell, Tiling(wrapper.shape, spec, folded), self.framework, wrapper)
        return attrs.evolve(cell, put=lambda value: (cell.put(value), wrapper)[1])


def describe(name: str) -> str:
    """Return how a message refers to a part of the state."""
    return repr(name) if name else "the state"


def _leaf_kind(value: Any, node: Cell | Opaque) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return structure.ARRAY if isinstance(value, np.ndarray) else structure.SCALAR
    return structure.TENSOR if isinstance(node, Cell) else structure.VALUE


def _is_empty_defaultdict(value: Any) -> bool:
    return type(value) is defaultdict and not value


def _refilled(empty: defaultdict[Any, Any], new: Any) -> Any:
    return defaultdict(empty.default_factory, new) if isinstance(new, dict) else new


def _array(array: np.ndarray | np.generic) -> Cell:
    if isinstance(array, np.generic):
        return Cell(lambda: np.asarray(array), lambda new: new[()])
    return Cell(lambda: array, lambda new: new, id(array), in_place=array.flags.writeable)


def _tiled(storage: Any, tiling: Tiling, framework: Checkpoints, owner: Any) -> Cell:
    def put(value: Tiled) -> Any:
        stored = storage.put(value.storage)
        return value.around(stored) if owner is None else owner

    return attrs.evolve(storage, get=lambda: framework.sharding.tiled(storage.get(), tiling), put=put)


def _stateful(value: Any) -> Opaque | None:
    if isinstance(value, type) or not all(hasattr(value, n) for n in ("state_dict", "load_state_dict")):
        return None
    return Opaque(value.state_dict, lambda state: (value.load_state_dict(state), value)[1])


def _container(value: Any) -> Parts:
    if isinstance(value, Mapping):
        return _keyed(value)
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", None) or map(str, range(len(value)))
        make = getattr(type(value), "_make", type(value))
        return Parts(dict(zip(names, value, strict=True)), lambda loaded: make(loaded.values()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _record(value, [field.name for field in dataclasses.fields(value)])
    if attrs.has(type(value)):
        return _record(value, [field.name for field in attrs.fields(type(value))])
    raise ArgumentError(
        f"it is a {type(value).__name__}, and nothing is pickled. Use tensors and plain values, or give it "
        "the methods state_dict and load_state_dict"
    )


def _keyed(mapping: Mapping[Any, Any]) -> Parts:
    keys = {str(key): key for key in mapping}
    if len(keys) < len(mapping) or not all(isinstance(key, str | int) for key in mapping):
        raise ArgumentError("its keys are not distinct strings or integers. Rename them")

    def rebuild(loaded: dict[str, Any]) -> Any:
        result: Any = copy.copy(mapping) if isinstance(mapping, dict) else dict(mapping)
        for name, value in loaded.items():
            result[keys[name]] = value
        return result

    return Parts({name: mapping[key] for name, key in keys.items()}, rebuild)


def _record(record: Any, fields: list[str]) -> Parts:
    def rebuild(loaded: dict[str, Any]) -> Any:
        result = record
        for name, value in loaded.items():
            if result is record and _is_frozen(record, name):
                result = copy.copy(record)
            object.__setattr__(result, name, value)  # A validator could fail when the rest has been loaded.
        return result

    return Parts({name: getattr(record, name) for name in fields}, rebuild)


def _is_frozen(record: Any, field: str) -> bool:
    try:
        setattr(record, field, getattr(record, field))
    except Exception as error:
        return isinstance(error, AttributeError)
    return False
