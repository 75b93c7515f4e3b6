"""Asynchronous training on PyTorch: workers compute on copies, and servers run the optimizer.

``optimizer.step()`` sends each server the gradients of its parameters. The server applies them with an
optimizer of the same class, and answers with the values that have changed since this worker last heard.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
import numpy as np
import torch
from torch.distributed import rpc
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distcore import ArgumentError, BackendError, UnsupportedError
from distcore.backend.roles import Roles, Servers, Team, Variable
from distcore.cluster import Cluster, DeviceName, parse_device_string
from distcore_torch._private import uncompiled
from distcore_torch.backend import TorchBackend
from distcore_torch.models import wrapping
from distcore_torch.models.structure import Model
from distcore_torch.rows import streams
from distcore_torch.servers import store
from distcore_torch.servers.rpc import Connection
from distcore_torch.servers.state import Copy, ServedState, State, state_of


@attrs.define(eq=False)
class _Shared:
    """A model, and the copy of each of its variables by path."""

    model: Model
    copies: dict[str, Copy]


@attrs.define(eq=False)
class _Served:
    """An optimizer whose state and work are the servers'."""

    name: str
    optimizer: Optimizer
    shared: _Shared
    state: ServedState = attrs.field(init=False)
    hidden: list[list[tuple[torch.Tensor, torch.Tensor]]] = attrs.Factory(list)
    """The gradients that each running `step` must not see. A subclass's may call its parent's."""

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


class TorchServers(Servers):
    @classmethod
    def check_start(cls, cluster: Cluster) -> None:
        if not rpc.is_available() or not hasattr(rpc, "TensorPipeAgent"):
            raise BackendError(
                "This build of PyTorch lacks torch.distributed.rpc, on which parameter servers run. Install "
                "another, or use sync mode."
            )

    def __init__(self, team: Team, roles: Roles) -> None:
        backend, devices = cast(TorchBackend, roles.backend), roles.devices()
        self._team = team
        self._backend = backend
        self._shared: list[_Shared] = []
        self._copies: dict[int, Copy] = {}
        self._served: dict[int, _Served] = {}
        self._hooks = contextlib.ExitStack()
        if team.cluster.is_parameter_server:
            store.ParameterStore.current = store.ParameterStore(
                {_spell(n): each for n, each in devices.items()}
            )
        self._connection = Connection(team)
        if team.cluster.is_worker:
            self._hooks.callback(register_optimizer_step_pre_hook(self._refuse_unshared_optimizer).remove)

    def check(self, model: Any, optimizers: Sequence[Any]) -> None:
        own = set(map(id, state_of(self._parts(model)).values()))
        for optimizer in optimizers:
            if not isinstance(optimizer, Optimizer):
                raise ArgumentError(
                    f"distribute: the optimizer is a {type(optimizer).__name__}. Pass a torch.optim one."
                )
            if isinstance(optimizer, torch.optim.LBFGS):
                raise UnsupportedError(
                    "distribute: L-BFGS evaluates the model itself, which a server cannot. Use sync mode."
                )
            for group in optimizer.param_groups:
                _options(group)
                if not all(id(each) in own or id(each) in self._copies for each in group["params"]):
                    raise _unshared()

    def share(self, model: Any, optimizers: Sequence[Any], devices: Mapping[str, DeviceName]) -> Any:
        parts, is_first = self._parts(model), self._team.cluster.task == 0
        parts.require_gradients(in_place=True)
        buffers = set(map(id, parts.buffers().values()))
        shared, created = _Shared(parts, {}), {}
        for path, tensor in state_of(parts).items():
            if id(tensor) not in self._copies:
                key = f"{len(self._shared)}:{path}"
                copy = Copy(key, devices[path].task or 0, tensor, is_buffer=id(tensor) in buffers)
                self._copies[id(tensor)], created[copy] = copy, _spell(devices[path])
            shared.copies[path] = self._copies[id(tensor)]
        self._shared.append(shared)
        for optimizer in optimizers:
            if id(optimizer) not in self._served:
                self._adopt(optimizer, shared, keep_state=is_first)
        self._exchange(list(shared.copies.values()), created=created if is_first else {})
        self._vary_dropout(parts)
        return parts.value

    def locate(self, variables: Sequence[Variable]) -> list[DeviceName | None]:
        self._follow_buffers()
        found = {
            key: self._device(server, device)
            for server, inventory in self._inventories().items()
            for key, device in inventory["variables"].items()
        }
        copies = [self._copies.get(id(variable.native)) for variable in variables]
        return [found[copy.key] if copy else None for copy in copies]

    def locate_state(self, optimizer: Any) -> dict[str, DeviceName] | None:
        if id(optimizer) not in self._served:
            return None
        self._exchange([])
        return {
            f"{key.partition(':')[2]}.{slot}": self._device(server, device)
            for server, inventory in self._inventories().items()
            for key, slots in inventory["state"].get(self._served[id(optimizer)].name, {}).items()
            for slot, device in slots.items()
        }

    def synchronize(self) -> None:
        self._exchange(list(self._copies.values()))

    def withdraw(self) -> None:
        self.synchronize()
        for served in self._served.values():
            served.optimizer.state = defaultdict(dict, self._fetch_state(served))

    def close(self, *, together: bool) -> None:
        self._hooks.close()
        for served in self._served.values():
            if served.optimizer.state is served.state:
                served.optimizer.state = defaultdict(dict)
        self._connection.close(together=together)

    # Optimizers

    def _adopt(self, optimizer: Optimizer, shared: _Shared, *, keep_state: bool) -> None:
        served = self._served[id(optimizer)] = _Served(f"optimizer {len(self._served)}", optimizer, shared)
        served.state = ServedState(functools.partial(self._fetch_state, served))
        if not keep_state:
            optimizer.state = served.state
        self._hooks.callback(optimizer.register_step_pre_hook(self._before_step).remove)
        self._hooks.callback(optimizer.register_step_post_hook(self._after_step).remove)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Have the servers take the step, and leave the optimizer here no gradient to work on."""
        served = self._served[id(optimizer)]
        if closure := kwargs.get("closure") or next(iter(args[1:]), None):
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {"closure": lambda: loss}
        pairs = [(each, each.grad) for each in served.parameters() if each.grad is not None]
        if pairs or not served.hidden:
            self._step(served, pairs)
        for parameter, _ in pairs:
            parameter.grad = None
        served.hidden.append(pairs)
        return args, kwargs

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        for parameter, gradient in self._served[id(optimizer)].hidden.pop():
            parameter.grad = gradient

    def _step(self, served: _Served, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        optimizer = served.optimizer
        # A GradScaler leaves these two to a fused optimizer.
        scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        if not all(id(parameter) in self._copies for parameter in served.parameters()):
            raise _unshared()
        steps: defaultdict[int, dict[str, Any]] = defaultdict(
            lambda: {
                "name": served.name,
                "kind": store.class_name(type(optimizer)),
                "defaults": _options(optimizer.defaults),
                "groups": [],
                "gradients": {},
            }
        )
        for group in optimizer.param_groups:
            copies, options = [self._copies[id(parameter)] for parameter in group["params"]], _options(group)
            for server in dict.fromkeys(copy.server for copy in copies):
                steps[server]["groups"].append(([c.key for c in copies if c.server == server], options))
        for parameter, gradient in () if overflow is not None and overflow.item() else pairs:
            copy = self._copies[id(parameter)]
            steps[copy.server]["gradients"][copy.key] = _plain(
                gradient if scale is None else gradient / scale
            )
        # Another optimizer's parameters may be in use, between a forward and a backward.
        theirs = {id(p) for each in self._served.values() if each is not served for p in each.parameters()}
        copies = [copy for copy in served.shared.copies.values() if id(copy.tensor) not in theirs]
        self._exchange([*copies, *(self._copies[id(p)] for p in served.parameters())], steps=steps)

    def _fetch_state(self, served: _Served) -> dict[torch.Tensor, State]:
        """Renew the model in the same request, so that a checkpoint has each parameter with its own state."""
        copies = [*served.shared.copies.values(), *(self._copies[id(p)] for p in served.parameters())]
        answers = self._exchange(copies, state=served.name)
        states = {key: state for answer in answers.values() for key, state in answer["state"].items()}
        found = (
            (parameter, states.get(self._copies[id(parameter)].key)) for parameter in served.parameters()
        )
        return {p: store.states_on(state, p.device) for p, state in found if state}

    def _changed_state(self, served: _Served) -> Mapping[torch.Tensor, State]:
        changed, state = served.state.release(), served.optimizer.state
        if state is not served.state:  # It is worker 0's own, or load_state_dict has replaced it.
            changed = {parameter: state.get(parameter, {}) for parameter in served.parameters()}
            served.optimizer.state = served.state
        return changed

    def _refuse_unshared_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if id(optimizer) not in self._served and any(id(parameter) in self._copies for parameter in held):
            raise ArgumentError(
                f"This {type(optimizer).__name__} would update only this worker's copy of the model. Pass it "
                "to rt.distribute as optimizer=, so that the parameter servers run it."
            )

    # Messages

    def _exchange(
        self,
        copies: Sequence[Copy],
        *,
        created: Mapping[Copy, str] | None = None,
        steps: Mapping[int, Any] | None = None,
        state: str | None = None,
    ) -> dict[int, Any]:
        """Send what the program has assigned, with one request to each server, and renew some copies."""
        self._follow_buffers()
        requests: defaultdict[int, dict[str, Any]] = defaultdict(
            lambda: {"create": {}, "assign": {}, "assign_state": {}, "revisions": {}, "state": state}
        )
        for copy in dict.fromkeys(copies):
            request = requests[copy.server]
            request["revisions"][copy.key] = copy.revision
            if created and copy in created:
                request["create"][copy.key] = created[copy]
            if copy.key in request["create"] or copy.is_assigned():
                request["assign"][copy.key] = _plain(copy.tensor)
        for served in self._served.values():
            for parameter, changed in self._changed_state(served).items():
                copy = self._copies[id(parameter)]
                requests[copy.server]["assign_state"].setdefault(served.name, {})[copy.key] = _options(
                    changed
                )
        for server, step in (steps or {}).items():
            requests[server]["step"] = step
        answers = self._connection.call(store.answer, {i: (each,) for i, each in requests.items()})
        for copy in copies:
            if found := answers[copy.server]["values"].pop(copy.key, None):
                copy.renew(*found)
        return answers

    def _follow_buffers(self) -> None:
        """A module may assign a new tensor to a buffer."""
        for shared in self._shared:
            if any(copy.is_buffer for copy in shared.copies.values()):
                for path, tensor in shared.model.buffers().items():
                    if (copy := shared.copies.get(path)) and copy.tensor is not tensor:
                        del self._copies[id(copy.tensor)]
                        copy.tensor, self._copies[id(tensor)] = tensor, copy

    def _inventories(self) -> dict[int, Any]:
        servers = range(self._team.cluster.ps.replicas)
        return self._connection.call(store.inventory, dict.fromkeys(servers, ()))

    def _device(self, server: int, device: str) -> DeviceName:
        return parse_device_string(f"{self._team.cluster.ps.name}/replica:0/task:{server}/{device}")

    def _parts(self, model: Any) -> Model:
        return Model(self._backend.ops, model, "distribute")

    def _vary_dropout(self, model: Model) -> None:
        """Workers that seed alike would otherwise drop the same units."""
        if self._team.cluster.world_size > 1:
            for root in model.modules():
                wrapping.wrap(root, functools.partial(_in_own_stream, self._team.cluster.rank))
                self._hooks.callback(wrapping.unwrap, root)


@uncompiled
def _in_own_stream(worker: int, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with streams.for_rows(worker, streams.OWN_ROWS, drew=False):
        return forward(*args, **kwargs)


def _spell(device: DeviceName) -> str:
    return f"device:{device.type}:{device.index}"


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _plain(value, name) for name, value in group.items() if name not in ("params", "param_names")
    }


def _plain(value: Any, name: str = "") -> Any:
    """Return a value that RPC sends as data, and not as a pickled object."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(_plain(each, name) for each in value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UnsupportedError(
        f"The optimizer's {name!r} is a {type(value).__name__}, and only tensors, numbers and text go to a "
        "parameter server. Use such a value, or sync mode."
    )


def _unshared() -> ArgumentError:
    return ArgumentError(
        "The optimizer has a parameter that is not on the parameter servers. Pass rt.distribute everything "
        "that it updates; a list of modules is a model too."
    )
