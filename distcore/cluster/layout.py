"""The roles, counts and device tables that are computed from a cluster's job specs."""

from distcore.cluster import checks, roles
from distcore.cluster.device_names import make_device_string, parse_device_string
from distcore.cluster.job_spec import JobSpec
from distcore.errors import ClusterError
from distcore.reading import brief

MAX_TABLE_DEVICES = 1 << 20

DeviceTable = tuple[tuple[str, ...], ...]
"""Device strings, with a row for each task."""


class ClusterLayout:
    """A base class of `Cluster`, with the properties that are computed from the fields below."""

    __slots__ = ()

    mode: str
    job: str
    task: int
    worker: JobSpec
    ps: JobSpec
    input: JobSpec
    split_id: int
    eager: bool
    present_devices: tuple[str, ...]

    @property
    def synchronous(self) -> bool:
        return self.mode == "sync"

    @property
    def asynchronous(self) -> bool:
        return self.mode == "async"

    @property
    def is_worker(self) -> bool:
        """Whether this task trains: in step with the other workers if `synchronous`, else at its own pace."""
        return roles.ROLES[self.job].spec == "worker"

    @property
    def is_parameter_server(self) -> bool:
        return self.job == "ps"

    @property
    def is_evaluator(self) -> bool:
        """Whether the role is ``evaler`` or ``decoder``."""
        return self.job in ("evaler", "decoder")

    @property
    def is_executor_tpu(self) -> bool:
        return self.job in ("executor_tpu", "host_driven_executor_tpu")

    @property
    def job_spec(self) -> JobSpec:
        """The spec of the job that this task belongs to."""
        return getattr(self, roles.ROLES[self.job].spec)

    @property
    def num_replicas(self) -> int:
        return self.job_spec.replicas

    @property
    def tpus_per_replica(self) -> int:
        return self.job_spec.tpus_per_replica

    @property
    def num_tpu_hosts(self) -> int:
        return self.job_spec.num_tpu_hosts

    @property
    def num_devices_per_replica(self) -> int:
        return self.job_spec.devices_per_replica

    @property
    def total_worker_devices(self) -> int:
        """The devices of all the workers, whatever this task's role."""
        return self.worker.devices_per_replica * self.worker.replicas

    @property
    def num_devices_per_split(self) -> int:
        return self.job_spec.devices_per_split

    @property
    def num_splits_per_replica(self) -> int:
        """How many copies of the model one task holds."""
        splits, rest = divmod(self.num_devices_per_replica, self.num_devices_per_split)
        if rest:
            raise ClusterError(
                f"{roles.ROLES[self.job].spec}.devices_per_split is {self.num_devices_per_split}, which does "
                f"not divide a task's {self.num_devices_per_replica} devices. Choose a divisor."
            )
        return splits

    @property
    def num_splits_per_client(self) -> int:
        """How many copies of the model `available_devices` hold."""
        return self.num_splits_per_replica * (self.num_replicas if roles.ROLES[self.job].drives_all else 1)

    @property
    def all_worker_names(self) -> tuple[str, ...]:
        return (self.job_spec.name, *self.job_spec.additional_worker_names)

    @property
    def input_device(self) -> str:
        """The input job's first device in sync mode; otherwise ``""``, which leaves the choice open."""
        if self.asynchronous or self.input.replicas == 0:
            return ""
        if self.input.replicas > 1:
            raise ClusterError(
                f"input.replicas is {self.input.replicas}, so there is no one input device. "
                "Use input_targets, or list_devices(cluster.input)."
            )
        return self.first_device(self.input, 0)

    @property
    def input_targets(self) -> tuple[str, ...]:
        """The targets of the input job, as they were given."""
        roles.check_targets("input", self.input)
        return self.input.targets

    @property
    def worker_cluster_def(self) -> dict[str, list[str]] | None:
        """The workers' addresses by job name, as ``tf.train.ClusterSpec`` takes them; None if not given."""
        addresses = [str(address) for address in self.worker.addresses]
        return {self.worker.bare_name: addresses} if addresses else None

    @property
    def available_devices(self) -> DeviceTable:
        """The devices that this task may use: every row of its job's for a sync worker, else its own."""
        if self._replicates_on_tpu:
            cores = range(self.num_devices_per_split)
            return (tuple(f"device:TPU_REPLICATED_CORE:{core}" for core in cores),)
        table = self.list_devices(self.job_spec)
        return table if roles.ROLES[self.job].drives_all else (table[self.task],)

    def list_devices(self, spec: JobSpec) -> DeviceTable:
        """Return a job's GPUs, or its CPUs if it has none.

        If any of `present_devices` are of that job and type, they fill the table and must number exactly
        what the spec says.
        """
        if not isinstance(spec, JobSpec):
            raise ClusterError(f"{brief(spec)} is not a JobSpec. Pass one such as cluster.worker.")
        kind = "GPU" if spec.gpus_per_replica else "CPU"
        each = spec.gpus_per_replica or spec.num_tpu_hosts or spec.cpus_per_replica
        rows = range(spec.replicas)
        checks.check_count(f"The number of devices of {spec.name}", len(rows) * each, most=MAX_TABLE_DEVICES)
        if present := self._present(spec, kind):
            if len(present) != spec.replicas * each:
                raise ClusterError(
                    f"{spec.name} is described with {spec.replicas * each} {kind} devices ({spec.replicas} "
                    f"tasks of {each}), but has {len(present)}: {brief(present)}. Correct the job's spec."
                )
            return tuple(tuple(present[row * each : (row + 1) * each]) for row in rows)
        # Evaluators do not work together, so each is task 0 of a replica of its own.
        places = ((row, 0) if self.is_evaluator else (0, row) for row in rows)
        return tuple(
            tuple(make_device_string(spec.name, replica, task, kind, index) for index in range(each))
            for replica, task in places
        )

    def first_device(self, spec: JobSpec, task: int) -> str:
        """Return the first of a task's devices."""
        table = self.list_devices(spec)
        checks.check_count(f"The task of {spec.name}", task, most=len(table) - 1)
        if not table[task]:
            raise ClusterError(f"The tasks of {spec.name} have no devices. Set cpus_per_replica to 1.")
        return table[task][0]

    def worker_device_in_model_split(self, index: int) -> str:
        """Return a device of the model's copy number `split_id`, or ``""`` if the task has no devices.

        `index` wraps around, so a model written for more devices than a split has still runs.
        """
        index = checks.as_integer(index)
        if type(index) is not int:
            raise ClusterError(f"The index of a device in a split is {brief(index)}. Give a whole number.")
        devices = [device for row in self.available_devices for device in row]
        if not devices:
            return ""
        if not 0 <= self.split_id < self.num_splits_per_client:
            raise ClusterError(
                f"split_id is {self.split_id}, and this task has {self.num_splits_per_client} splits. "
                "Count from 0."
            )
        # One replicated computation serves every split, so all of them name the same cores.
        first = 0 if self._replicates_on_tpu else self.split_id * self.num_devices_per_split
        position = first + index % self.num_devices_per_split
        if position >= len(devices):
            raise ClusterError(
                f"Split {self.split_id} needs device {position}, and only {len(devices)} are available: "
                "eager code sees the TPUs' hosts, not their cores. Set eager to False."
            )
        return devices[position]

    @property
    def _replicates_on_tpu(self) -> bool:
        return self.tpus_per_replica > 0 and not self.eager

    def _present(self, spec: JobSpec, kind: str) -> list[str]:
        parsed = ((parse_device_string(text), text) for text in self.present_devices)
        found = [
            (name.replica or 0, name.task or 0, name.index or 0, text)
            for name, text in parsed
            if (name.job, name.type) == (spec.bare_name, kind)
        ]
        return [text for *_, text in sorted(found)]
