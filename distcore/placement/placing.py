"""Moving variables to the devices that a placer or the program has chosen."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from distcore.backend.roles import HOST, Roles, Variable
from distcore.cluster import Cluster, DeviceName, VarPlacer
from distcore.cluster.placers import DEFAULT_STRATEGY
from distcore.errors import ArgumentError, ClusterError
from distcore.placement.places import Places, uses_servers
from distcore.tensors import nest


class Placing:
    """Remembers which variables have been placed, and each strategy's loads."""

    def __init__(self, cluster: Cluster, roles: Roles) -> None:
        self.roles = roles
        self.places = Places(cluster, roles)
        self._cluster = cluster
        self._placers: dict[str, VarPlacer] = {}
        # By identity, because variables compare elementwise. An entry goes when its variable does.
        self._placed: dict[int, tuple[weakref.ref[Any], DeviceName]] = {}

    def place_on(self, model: Any, text: str) -> Any:
        """Put all of a model on one device."""
        device = self.places.find(text)
        if device.job is None:
            self.roles.compute_on(model, self.places.natives[device])
        is_layer = device.job is None and callable(model)  # A layer need not have variables.
        variables = self.roles.variables(model) if is_layer else self.variables(model, "place")
        return self._put(model, {variable.path: device for variable in variables})

    def place_by(self, model: Any, strategy: str | None) -> Any:
        """Put each variable that has no device yet where a strategy says."""
        if self._cluster.synchronous and self._cluster.world_size > 1:
            raise ClusterError(
                f"A placer gives each variable one device, and each of these {self._cluster.world_size} "
                "synchronous workers needs its own copy. Spread variables with a plan that has fsdp, or use "
                "async mode with parameter servers."
            )
        return self._put(model, self.choose(self.variables(model, "place"), strategy))

    def variables(self, model: Any, caller: str) -> list[Variable]:
        """Return a model's variables, of which it must have some."""
        if variables := self.roles.variables(model):
            return variables
        raise ArgumentError(
            f"{caller}: the {type(model).__name__} has no variables. Pass a model that has been built, or a "
            "nest of variables."
        )

    def choose(self, variables: Sequence[Variable], strategy: str | None = None) -> dict[str, DeviceName]:
        """Return each variable's device, by path. With servers, only a placement on one is kept."""
        if strategy is not None and not isinstance(strategy, str):
            raise ArgumentError(f"strategy is a {type(strategy).__name__}. Give the name of one.")
        key = DEFAULT_STRATEGY if strategy is None else strategy
        if key not in self._placers:
            self._placers[key] = self._cluster.get_placer(strategy)
        chosen = {}
        for variable in variables:
            device = self.explicit(variable)
            if device is None or (device.job is None and uses_servers(self._cluster)):
                text = self._placers[key].place_variable(
                    variable.shape, variable.itemsize, name=variable.path
                )
                device = self.places.find(text)
            chosen[variable.path] = device
        return chosen

    def explicit(self, variable: Variable) -> DeviceName | None:
        """Return a variable's device if it was placed, here or through the framework."""
        if entry := self._placed.get(id(variable.native)):
            return entry[1]
        device = self.roles.device_of(variable)
        return None if device in (self.places.first, HOST) else device

    def check_unplaced(self, model: Any) -> None:
        """Refuse to lay out by a plan what has been put on chosen devices."""
        for variable in self.roles.variables(model) if self._placed else ():
            _, device = self._placed.get(id(variable.native), (None, self.places.first))
            if device != self.places.first:
                raise ArgumentError(
                    f"distribute: rt.place has put {variable.path} on {self.places.spell(device)}, and a "
                    "plan would move it. Train a placed model as it is, or split its layers by a plan."
                )

    def to_device(self, tree: Any, text: str) -> Any:
        """Return a nest with its tensors on one of this process's devices."""
        if (device := self.places.find(text)).job is not None:
            raise ArgumentError(
                f"to_device: {text!r} is a server's, which holds only variables. Use rt.place."
            )
        ops, native = self.roles.backend.ops, self.places.natives[device]
        return nest.map_leaves(ops, lambda x: self.roles.transfer(x, native) if ops.is_tensor(x) else x, tree)

    def move(self, model: Any, devices: Mapping[str, DeviceName]) -> Any:
        """Move the variables that are bound for this process's devices."""
        own = {path: self.places.natives[device] for path, device in devices.items() if device.job is None}
        return self.roles.move(model, own) if own else model

    def _put(self, model: Any, devices: Mapping[str, DeviceName]) -> Any:
        model = self.move(model, devices)
        for variable in self.roles.variables(model):
            key = id(variable.native)
            forget = functools.partial(self._placed.pop, key)
            self._placed[key] = weakref.ref(variable.native, forget), devices[variable.path]
        return model
