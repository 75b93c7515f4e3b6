"""Asynchronous training on TensorFlow: every worker is a client of the same servers.

A worker keeps no copy. Its variables are handles to named resources on the servers, so its own ops and
functions read and update them there.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from distcore import ArgumentError, BackendError
from distcore.backend.roles import Roles, Servers, Team, Variable
from distcore.cluster import Address, Cluster, DeviceName, parse_device_string
from distcore.tensors import nest
from distcore_keras import Optimizer, storage
from distcore_keras.layers import random_states, vary_seed
from distcore_keras.optimizers import around_updates, owned_slots, variables_of, with_inner
from distcore_keras.patches import ASSIGN_ADD, UPDATE_STEP, ObjectPatches
from distcore_tensorflow import _private_cluster, _private_variables, cluster
from distcore_tensorflow.models.redirected import transform
from distcore_tensorflow.models.structure import STRUCTURE, forget_traces, trainable_in

_LOST = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


class TensorFlowServers(Servers):
    @classmethod
    def check_start(cls, cluster: Cluster) -> None:
        if (cluster.is_worker or cluster.is_parameter_server) and _private_cluster.has_started():
            raise BackendError(
                "TensorFlow has already run an operation, and what it has made would be lost on joining "
                "parameter servers. Call dc.init first, once, before making any tensor, dataset or model."
            )

    def __init__(self, team: Team, roles: Roles) -> None:
        self._team = team
        self._roles = roles
        self._shared: dict[int, tf.Variable] = {}
        self._state: set[int] = set()
        """Those of the shared variables that are an optimizer's."""
        self._models: list[Any] = []
        self._optimizers = ObjectPatches()
        self._wrappers = contextlib.ExitStack()
        described, own = team.cluster, Address.free(team.host)
        job = described.job_spec.bare_name
        addresses = team.exchange(str(own))
        cluster.bypass_proxy(addresses)
        # Workers stay unknown to each other, so that none is held up by another.
        alone = {job: {described.task: str(own)}}
        jobs = tf.train.ClusterSpec(alone | {described.ps.bare_name: addresses[: described.ps.replicas]})
        # Worker 0 goes ahead: two clients that both find a server unused can crash it, each replacing what
        # the other has set up there.
        turn = 0 if described.is_parameter_server else min(described.task + 1, 2)
        for now in range(3):
            if now == turn:
                try:
                    with team.restricting(own, tf):
                        self._start(jobs if turn else tf.train.ClusterSpec(alone))
                except tf.errors.OpError as error:
                    raise BackendError(f"TensorFlow could not serve on {own}: {error.message}") from error
            team.exchange(None)
        self._wrappers.enter_context(around_updates(self._check_update))
        self._wrappers.enter_context(ASSIGN_ADD.wrapping(self._add_in_one_op))

    def check(self, model: Any, optimizers: Sequence[Any]) -> None:
        if not tf.executing_eagerly():
            raise ArgumentError("distribute cannot be traced. Call it outside tf.function.")
        for optimizer in optimizers:
            if not isinstance(optimizer, Optimizer):
                raise ArgumentError(
                    f"distribute: the optimizer is a {type(optimizer).__name__}. Pass a Keras optimizer."
                )
        known = self._shared.keys() | {id(each.native) for each in self._roles.variables(model)}
        for optimizer in _with_compiled(model, optimizers):
            if not all(id(storage(each)) in known for each in variables_of(optimizer)):
                raise ArgumentError(
                    "distribute: the optimizer is built for a variable that is not in the model. Pass "
                    "everything that it updates; a list of models is a model too."
                )

    def share(self, model: Any, optimizers: Sequence[Any], owners: Mapping[str, DeviceName]) -> Any:
        variables = self._roles.variables(model)
        optimizers = _with_compiled(model, optimizers)
        for optimizer in optimizers:
            if not optimizer.built:
                optimizer.build(trainable_in(nest.flatten(None, model)[0]))
        for variable in variables:
            self._serve(variable.native, _spell(owners[variable.path]))
        for optimizer in optimizers:
            self._adopt(optimizer, _spell(owners[variables[0].path]))
        self._models.append(model)
        forget_traces(model)
        self._vary_dropout(model)
        return model

    def locate(self, variables: Sequence[Variable]) -> list[DeviceName | None]:
        return [_owner(each.native) if id(each.native) in self._shared else None for each in variables]

    def locate_state(self, optimizer: Any) -> dict[str, DeviceName] | None:
        if not isinstance(optimizer, Optimizer) or optimizer not in self._optimizers:
            return None
        return {variable.path: _owner(storage(variable)) for variable in optimizer.variables}

    def withdraw(self) -> None:
        device = next(iter(self._roles.devices().values()))
        with self._explaining():
            for variable in self._shared.values():
                with tf.device(device):
                    backing = tf.Variable(variable.numpy(), dtype=variable.dtype)
                _private_variables.set_handle(variable, backing.handle)
            for model in self._models:
                forget_traces(model)
            _private_cluster.disconnect(self._team.cluster.ps.bare_name)

    def is_lost_connection(self, error: BaseException) -> bool:
        return isinstance(error, _LOST)

    def close(self, *, together: bool) -> None:
        self._wrappers.close()
        self._optimizers.close()

    def _start(self, jobs: tf.train.ClusterSpec) -> None:
        described = self._team.cluster
        job, task = described.job_spec.bare_name, described.task
        if described.is_worker:
            # As under TensorFlow's own strategy, an op then returns only once its server has run it.
            os.environ["TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE"] = "False"
            tf.config.experimental_connect_to_cluster(jobs, job, task, "grpc")
            tf.config.list_logical_devices()  # Otherwise it would connect, and listen, only at its first op.
            return
        config = tf.compat.v1.ConfigProto(device_count={"CPU": len(tf.config.list_logical_devices("CPU"))})
        config.gpu_options.allow_growth = True
        self._server = tf.distribute.Server(jobs, job, task, "grpc", config)
        """TensorFlow cannot stop it, so it lasts as long as the process."""

    def _serve(self, variable: tf.Variable, device: str) -> None:
        """Workers share their variables in the same order, so that order names them."""
        if id(variable) in self._shared:
            return
        with self._explaining(), tf.device(device):
            handle = _private_variables.named_handle(f"variable_{len(self._shared)}", variable)
            if self._team.cluster.task == 0:
                tf.raw_ops.AssignVariableOp(resource=handle, value=variable.read_value())
        transform(variable, type(variable), handle)
        self._shared[id(variable)] = variable

    def _adopt(self, optimizer: Optimizer, default: str) -> None:
        devices = {id(slot): storage(parameter).device for slot, parameter in owned_slots(optimizer)}
        for variable in optimizer.variables:
            self._serve(storage(variable), devices.get(id(variable), default))
            self._state.add(id(storage(variable)))
        for each in with_inner(optimizer):
            if each not in self._optimizers:
                self._optimizers.wrap(each, UPDATE_STEP, _beside_variable)

    @contextlib.contextmanager
    def _check_update(self, optimizer: Any, updated: list[Any]) -> Iterator[None]:
        if optimizer not in self._optimizers and any(id(storage(each)) in self._shared for each in updated):
            raise ArgumentError(
                f"This {type(optimizer).__name__} would keep its state on this worker alone. Pass it to "
                "rt.distribute as optimizer=, or compile the model before that."
            )
        self._team.check()
        yield

    def _add_in_one_op(self, add: Callable[..., Any], variable: Any, value: Any) -> Any:
        """Keras reads, adds and assigns, and would lose the steps that other workers count meanwhile."""
        if id(held := storage(variable)) not in self._state:
            return add(variable, value)
        return held.assign_add(tf.cast(value, held.dtype))

    def _vary_dropout(self, model: Any) -> None:
        """Workers that seed alike would otherwise drop the same units. Random states are not shared."""
        for state in random_states(STRUCTURE.modules_in(model)):
            vary_seed(state, self._team.cluster.task)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except _LOST as error:
            raise self._team.explain(error) from error


def _spell(name: DeviceName) -> str:
    return tf.DeviceSpec(name.job, name.replica, name.task, name.type, name.index).to_string()


def _owner(variable: tf.Variable) -> DeviceName:
    return parse_device_string(variable.device)


def _beside_variable(update: Callable[..., Any], gradient: Any, variable: Any, learning_rate: Any) -> Any:
    """Run an update on the variable's server. On the worker, every slot would cross the network twice."""
    with tf.device(storage(variable).device):
        return update(gradient, variable, learning_rate)


def _with_compiled(model: Any, optimizers: Sequence[Any]) -> list[Any]:
    compiled = (getattr(leaf, "optimizer", None) for leaf in nest.flatten(None, model)[0])
    found = [*optimizers, *(each for each in compiled if isinstance(each, Optimizer))]
    return list({id(each): each for each in found}.values())
