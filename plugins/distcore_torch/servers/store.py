"""What a parameter server holds, and the two functions that workers call on it.

Requests and answers are dicts of tensors and plain values. An optimizer's class travels as its name, and is
looked up among the optimizers that this process has defined already: nothing is imported for it.
"""

import inspect
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from distcore import UnsupportedError

# They choose among kernels with the same results, and need state in places that depend on the device.
_KERNEL_OPTIONS = ("fused", "capturable")


def class_name(kind: type) -> str:
    """Return the name by which a server knows a class."""
    return f"{kind.__module__}.{kind.__qualname__}"


class ParameterStore:
    """Variables and optimizers by key. Requests take effect one at a time, in the order that they arrive."""

    current: "ParameterStore"

    def __init__(self, devices: Mapping[str, torch.device]) -> None:
        self.lock = threading.Lock()
        self._devices = devices
        self._tensors: dict[str, torch.Tensor] = {}
        self._revisions: defaultdict[str, int] = defaultdict(int)
        self._states: defaultdict[str, Any] = defaultdict(lambda: defaultdict(dict))
        self._optimizers: dict[str, tuple[list[list[str]], Optimizer]] = {}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Create, assign, apply gradients, and then return what the worker lacks."""
        for key, device in request.get("create", {}).items():
            self._tensors[key] = torch.empty_like(request["assign"][key], device=self._devices[device])
        for key, value in request["assign"].items():
            self._tensors[key].data.copy_(value)
            self._revisions[key] += 1
        for name, states in request["assign_state"].items():
            for key, state in states.items():
                tensor = self._tensors[key]
                self._states[name][tensor] = states_on(state, tensor.device)
        if "step" in request:
            self._step(**request["step"])
        changed = [key for key, known in request["revisions"].items() if known != self._revisions[key]]
        # Copies, because the answer is sent after the lock has gone to the next request.
        answer: dict[str, Any] = {
            "values": {key: (_snapshot(self._tensors[key]), self._revisions[key]) for key in changed}
        }
        if name := request.get("state"):
            answer["state"] = {
                key: {slot: _snapshot(value) for slot, value in state.items()}
                for key, state in self._states_of(name)
            }
        return answer

    def inventory(self) -> dict[str, Any]:
        """Return the device of every tensor."""
        names = {device: name for name, device in reversed(list(self._devices.items()))}
        return {
            "variables": {key: names[tensor.device] for key, tensor in self._tensors.items()},
            "state": {
                name: {
                    key: {slot: names[x.device] for slot, x in state.items() if torch.is_tensor(x)}
                    for key, state in self._states_of(name)
                }
                for name in self._states
            },
        }

    def _states_of(self, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        states = self._states[name]
        return ((key, states[tensor]) for key, tensor in self._tensors.items() if states.get(tensor))

    def _step(
        self, name: str, kind: str, defaults: Any, groups: list[Any], gradients: dict[str, torch.Tensor]
    ) -> None:
        members = [keys for keys, _ in groups]
        if name not in self._optimizers or self._optimizers[name][0] != members:
            self._optimizers[name] = members, self._build(name, kind, defaults, groups)
        optimizer = self._optimizers[name][1]
        for group, (_, options) in zip(optimizer.param_groups, groups, strict=True):
            group.update(_portable(options))
        try:
            for key, gradient in gradients.items():
                self._tensors[key].grad = gradient.to(self._tensors[key].device)
                self._revisions[key] += 1
            if gradients:
                optimizer.step()
        finally:
            for key in gradients:
                self._tensors[key].grad = None
        for group, (_, options) in zip(optimizer.param_groups, groups, strict=True):
            for option, sent in _portable(options).items():
                now = group.get(option)
                if now is not sent and (torch.is_tensor(now) or torch.is_tensor(sent) or now != sent):
                    raise UnsupportedError(
                        f"{kind} changes its option {option!r} as it steps, and each worker's next step "
                        "would undo that. Use another optimizer, or sync mode."
                    )

    def _build(self, name: str, kind: str, defaults: Any, groups: list[Any]) -> Optimizer:
        found = next((each for each in _subclasses(Optimizer) if class_name(each) == kind), None)
        if found is None:
            raise UnsupportedError(
                f"This server does not know the optimizer {kind}. Define or import it before rt.serve()."
            )
        accepted = inspect.signature(found).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
        optimizer = found(
            [
                {"params": [self._tensors[key].requires_grad_() for key in keys], **_portable(options)}
                for keys, options in groups
            ],
            **{option: x for option, x in _portable(defaults).items() if takes_any or option in accepted},
        )
        states = self._states[name]
        for tensor, initial in optimizer.state.items():  # Adagrad has state from the start.
            states[tensor] = states[tensor] or initial
        optimizer.state = states
        return optimizer


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Serve a request. An error goes back as text, which tells it from a lost connection."""
    with ParameterStore.current.lock:
        try:
            return ParameterStore.current.answer(request)
        except Exception as error:
            return {"error": "".join(traceback.format_exception_only(error)).strip()}


def inventory() -> dict[str, Any]:
    """See `ParameterStore.inventory`."""
    with ParameterStore.current.lock:
        return ParameterStore.current.inventory()


def states_on(state: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return one parameter's optimizer state on a device. PyTorch counts steps on the CPU."""
    return {slot: x.to(device) if torch.is_tensor(x) and slot != "step" else x for slot, x in state.items()}


def _snapshot(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


def _portable(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: False if name in _KERNEL_OPTIONS and x else x for name, x in options.items()}


def _subclasses(kind: Any) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
