"""`Cluster`: the processes of a job, their roles, and which of them this one is."""

import os
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Self

import attrs

from distcore.cluster import checks, documents, files, roles
from distcore.cluster import environment as env
from distcore.cluster.address import Address
from distcore.cluster.device_names import parse_device_string
from distcore.cluster.job_spec import JobSpec
from distcore.cluster.layout import ClusterLayout
from distcore.cluster.placers import VarPlacer, make_placer
from distcore.cluster.schedulers.choice import choose
from distcore.errors import ClusterError
from distcore.reading import brief

_IS_SPEC = checks.instance(JobSpec, "Give a JobSpec.")
_ENTERED: ContextVar[tuple["Cluster", ...]] = ContextVar("distcore.cluster", default=())


def _to_address(value: Address | str | None) -> Address | None:
    with checks.prefixing("coordinator: "):
        return checks.address(value) if isinstance(value, str) else value


def _to_text(value: str | os.PathLike[str]) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _to_devices(value: Iterable[str]) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise ClusterError(f"present_devices is {brief(value)}. Give a list of device strings.")
    names = tuple(value)
    for name in names:
        parse_device_string(name)
    return tuple(dict.fromkeys(names))


def _derived(default: Any) -> Any:
    return attrs.Factory(default, takes_self=True)


def _count(default: Any, least: int = 0) -> Any:
    return attrs.field(default=default, converter=checks.as_integer, validator=checks.count(least))


def _flag() -> Any:
    return attrs.field(default=None, validator=checks.flag)


def _shorthand() -> Any:
    return attrs.field(default=None, converter=checks.as_integer, eq=False, repr=False)


@attrs.frozen
class Task:
    """One process of a cluster."""

    job: str
    """The field of `Cluster`, and the table of a cluster file, that describes it, such as ``"ps"``."""
    index: int
    address: Address | None
    """Its entry in the job's targets, if the job has any."""
    cluster: "Cluster" = attrs.field(repr=False)
    """The cluster as this task sees it."""

    @property
    def environ(self) -> dict[str, str]:
        """The variables that tell a process to be this task."""
        return self.cluster.to_environ()

    def __str__(self) -> str:
        return f"{self.job} {self.index}"


@attrs.frozen(kw_only=True, repr=False)
class Cluster(ClusterLayout):
    """The jobs of a cluster, and the task that this process is. The default is one worker, on its own.

    This is one of the five core interfaces. A backend needs no adapter for it: its `Backend` reads the
    cluster from the `Job` that it is given.

    `rank` and `world_size` count the workers, in both modes: a worker's rank is its `task`, so asynchronous
    workers, which share no collectives, can still share out the input. Every other task, such as a parameter
    server or an evaluator, is rank 0 of 1.

    ``Cluster(rank=r, world_size=n, coordinator=c)`` is short for task r of n synchronous workers.

    ``with cluster:`` makes it the `current` one.
    """

    # These two only set the defaults of the next four. They are then cleared, so copies do not inherit them.
    _rank: int | None = _shorthand()
    _world_size: int | None = _shorthand()
    worker: JobSpec = attrs.field(
        default=_derived(lambda self: JobSpec(replicas=self._given_world_size())), validator=_IS_SPEC
    )
    mode: str = attrs.field(
        default=_derived(lambda self: "async" if self._world_size in (None, 1) else "sync"),
        validator=checks.choice(roles.MODES),
    )
    job: str = attrs.field(
        default=_derived(
            lambda self: "trainer_client" if self._world_size and self.synchronous else "trainer"
        ),
        validator=checks.choice(roles.ROLES),
    )
    """This task's role."""
    task: int = _count(_derived(lambda self: self._rank or 0))
    ps: JobSpec = attrs.field(default=JobSpec(), validator=_IS_SPEC)
    controller: JobSpec = attrs.field(default=JobSpec(), validator=_IS_SPEC)
    train_summaries: JobSpec = attrs.field(default=JobSpec(), validator=_IS_SPEC)
    input: JobSpec = attrs.field(default=JobSpec(replicas=0), validator=_IS_SPEC)
    evaler: JobSpec = attrs.field(default=JobSpec(replicas=0), validator=_IS_SPEC)
    decoder: JobSpec = attrs.field(default=JobSpec(replicas=0), validator=_IS_SPEC)
    local_rank: int = _count(_derived(lambda self: self._place_on_host()[0]))
    """This process's position among the ranks on its host. By default, the workers' targets decide."""
    local_world_size: int = _count(_derived(lambda self: self._place_on_host()[1]))
    coordinator: Address | None = attrs.field(
        default=_derived(lambda self: next(iter(getattr(self.worker, "addresses", ())), None)),
        converter=_to_address,
        validator=checks.instance(Address | None, 'Give "HOST:PORT".'),
    )
    """Where the tasks find worker 0 at start-up; by default its target.

    This is what the launcher said. Rank 0 listens elsewhere if, say, torchrun's own store holds that port.
    `distcore doctor --job` shows where.
    """
    split_id: int = _count(0, least=-checks.MAX_PROCESSES)
    """Which copy of the model `worker_device_in_model_split` returns the devices of."""
    present_devices: tuple[str, ...] = attrs.field(default=(), converter=_to_devices)
    """The devices that really exist, if known. `list_devices` checks the job specs against them."""
    eager: bool = attrs.field(default=False, validator=checks.instance(bool, "Give true or false."))
    """Whether a job with TPUs runs op by op on their hosts, and not as one replicated computation."""
    logdir: str = attrs.field(default="", converter=_to_text, validator=checks.text)
    tf_data_service_address: str = attrs.field(default="", validator=checks.text)
    reporting_job: str = attrs.field(default="evaler", validator=checks.text)
    do_eval: bool | None = _flag()
    in_unit_test: bool | None = _flag()
    _add_summary: bool | None = _flag()
    _require_sequential_input_order: bool | None = _flag()
    xla_device: str | None = attrs.field(default=None, validator=attrs.validators.optional(checks.text))
    enable_asserts: bool | None = _flag()
    enable_check_numerics: bool | None = _flag()

    def __attrs_post_init__(self) -> None:
        roles.check(self.mode, self.job, self.task, self._specs)
        if self._rank not in (None, self.rank) or self._world_size not in (None, self.world_size):
            raise ClusterError(
                f"Task {self.task} of the job {self.job!r} is rank {self.rank} of {self.world_size}, which "
                "contradicts the given rank or world_size. Give those two, or task and the job specs."
            )
        if not 0 <= self.local_rank < self.local_world_size <= self.world_size:
            raise ClusterError(
                f"local_rank is {self.local_rank}, local_world_size is {self.local_world_size} and "
                f"world_size is {self.world_size}. Keep 0 <= local_rank < local_world_size <= world_size."
            )
        if self._world_size is not None:
            check_coordinator(self)
        object.__setattr__(self, "_rank", None)
        object.__setattr__(self, "_world_size", None)

    @classmethod
    def detect(cls, environ: Mapping[str, str] | None = None) -> Self:
        """Read the job from a launcher's environment variables. Without any, it is a one-process job."""
        return cls(**arguments_of(choose(Cluster, environ).cluster))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a cluster file, and return the cluster as worker 0 sees it. See `for_task` and `tasks`."""
        return files.read(cls, path)

    def to_environ(self) -> dict[str, str]:
        """Return the variables from which `detect` reads this cluster. Empty ones hide inherited values."""
        implied = Cluster(rank=self.rank, world_size=self.world_size, coordinator="any:1")
        return {
            env.RANK: str(self.rank),
            env.WORLD_SIZE: str(self.world_size),
            env.LOCAL_RANK: str(self.local_rank),
            env.LOCAL_WORLD_SIZE: str(self.local_world_size),
            env.COORDINATOR: str(self.coordinator or ""),
            env.CLUSTER: documents.encode(*map(arguments_of, (self, Cluster(), implied))),
        }

    @property
    def rank(self) -> int:
        """This process's position among the workers; 0 if it is not one of them."""
        return self.task if self._has_rank else 0

    @property
    def world_size(self) -> int:
        """The number of workers; 1 if this process is not one of them."""
        return self.worker.replicas if self._has_rank else 1

    @property
    def has_parameter_servers(self) -> bool:
        """Whether some tasks are parameter servers in processes of their own."""
        return bool(roles.own_processes(self._specs)["ps"])

    @property
    def add_summary(self) -> bool:
        """Whether this task writes summaries. Unless it was given, the role decides."""
        return roles.ROLES[self.job].adds_summary if self._add_summary is None else self._add_summary

    @property
    def require_sequential_input_order(self) -> bool | None:
        """Whether input must be read in order. Unless it was given, it follows `do_eval`."""
        given = self._require_sequential_input_order
        return self.do_eval if given is None else given

    def for_task(self, job: str, task: int = 0) -> Self:
        """Return the same cluster as another task sees it. `job` is a role, or ``"worker"``."""
        if job == "worker":
            # Without this check, a sync role would treat a higher index as a client that trains alone.
            checks.check_count("task", checks.as_integer(task), most=max(self.worker.replicas - 1, 0))
            job = self.job if self.is_worker else roles.WORKER_ROLES[self.mode]
        arguments: dict[str, Any] = {**arguments_of(self), "job": job, "task": task}
        del arguments["local_rank"], arguments["local_world_size"]
        return type(self)(**arguments)

    def tasks(self) -> tuple[Task, ...]:
        """Return one task for each process: the workers, then the servers, the evaluators and the rest."""
        specs = self._specs
        roles.check_startable(specs)
        return tuple(
            Task(job, i, specs[job].addresses[i] if specs[job].targets else None, self.for_task(job, i))
            for job, indices in roles.own_processes(specs).items()
            for i in indices
        )

    def get_placer(self, strategy: str | None = None) -> VarPlacer:
        """Return a fresh placer: ``"least_loaded"`` by default, or one that a plugin adds.

        An evaluator's placer keeps everything on its own first device, whatever the strategy.
        """
        return make_placer(self, strategy)

    def export_metrics(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. A subclass overrides this to send metrics to a monitoring system."""

    def with_devices(self, names: Iterable[str]) -> Self:
        """Return a copy that knows which devices really exist."""
        return attrs.evolve(self, present_devices=names)

    def with_eval(self, do_eval: bool | None = True) -> Self:
        return attrs.evolve(self, do_eval=do_eval)

    def with_model_split(self, split_id: int) -> Self:
        return attrs.evolve(self, split_id=split_id)

    def with_sequential_input_order(self, required: bool | None = True) -> Self:
        return attrs.evolve(self, require_sequential_input_order=required)

    @staticmethod
    def top() -> "Cluster | None":
        """Return the innermost cluster that this thread or asyncio task has entered, or None."""
        return next(reversed(_ENTERED.get()), None)

    @staticmethod
    def current() -> "Cluster":
        """Return the innermost cluster that has been entered, or else a default one."""
        return Cluster.top() or Cluster()

    def __enter__(self) -> Self:
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        if self.top() is not self:
            raise ClusterError("This cluster is not the innermost one. Leave scopes in reverse order.")
        _ENTERED.set(_ENTERED.get()[:-1])

    def __repr__(self) -> str:
        return checks.describe(self, Cluster())

    @property
    def _specs(self) -> dict[str, JobSpec]:
        return {job: getattr(self, job) for job in roles.JOBS}

    @property
    def _has_rank(self) -> bool:
        return self.is_worker and self.task < self.worker.replicas

    def _given_world_size(self) -> int:
        rank, size = self._rank or 0, 1 if self._world_size is None else self._world_size
        if type(rank) is not int or type(size) is not int or not 0 <= rank < size:
            raise ClusterError(
                f"rank is {brief(rank)} and world_size is {brief(size)}. "
                "A job has at least one process, and its ranks run from 0 to world_size - 1."
            )
        checks.check_count("world_size", size, least=1)
        return size

    def _place_on_host(self) -> tuple[int, int]:
        # Defaults are computed before any validator runs.
        for field in attrs.fields(Cluster):
            if field.validator and field.name in ("worker", "job", "task"):
                field.validator(self, field, getattr(self, field.name))
        hosts = [address.host for address in self.worker.addresses]
        if not self._has_rank or len(hosts) != self.world_size:
            return self.rank, self.world_size
        return hosts[: self.rank].count(hosts[self.rank]), hosts.count(hosts[self.rank])


def check_coordinator(cluster: Cluster) -> None:
    """Refuse a cluster whose workers could not find each other."""
    if cluster.world_size > 1 and cluster.coordinator is None:
        raise ClusterError(
            f"A job of {cluster.world_size} processes needs a coordinator. "
            f"Set {env.COORDINATOR} to a HOST:PORT on rank 0's machine."
        )


def arguments_of(cluster: Cluster) -> dict[str, Any]:
    """Return the arguments that make an equal cluster."""
    return {field.alias: getattr(cluster, field.name) for field in attrs.fields(type(cluster)) if field.eq}
