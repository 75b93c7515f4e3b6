"""The cluster families: how distcore answers each, and what is right where upstream is wrong."""

import math

import attrs

from distcore.cluster import Cluster, JobSpec, make_device_string, parse_device_string
from distcore.errors import ClusterError

COUNTS = (
    "num_replicas",
    "tpus_per_replica",
    "num_tpu_hosts",
    "num_devices_per_replica",
    "total_worker_devices",
    "num_devices_per_split",
    "num_splits_per_replica",
    "num_splits_per_client",
)


def cluster_of(given):
    """A case lists overrides of the defaults, also inside a job spec."""
    fields = {
        key: attrs.evolve(getattr(Cluster(), key), **value) if isinstance(value, dict) else value
        for key, value in given["cluster"].items()
    }
    return Cluster(**fields, eager=given.get("eager", False), present_devices=given.get("discovered", ()))


def device_string_make(given):
    parts = ("job_name", "replica_id", "task_id", "device_name", "device_id")
    return make_device_string(*(given[part] for part in parts))


def device_string_parse(given):
    name = parse_device_string(given["device_str"])
    parts = {"job": name.job, "replica": name.replica, "task": name.task, "device": name.type}
    return {key: value for key, value in parts.items() if value is not None}


def cluster_invariants(given):
    cluster_of(given)
    return "valid"


def cluster_counts(given):
    cluster = cluster_of(given)
    return {name: getattr(cluster, name) for name in COUNTS}


def list_devices(given):
    cluster = cluster_of(given)
    return cluster.list_devices(getattr(cluster, given["job_spec"]))


def least_loaded_placement(given):
    cluster = cluster_of(given)
    placer = cluster.get_placer()
    devices = [
        placer.place_variable(each["shape"], each["itemsize"], device=each.get("device") or "")
        for each in given["variables"]
    ]
    elements = [0] * cluster.ps.replicas
    for each, device in zip(given["variables"], devices, strict=True):
        if device in placer.devices and elements and None not in (each["shape"] or ()):
            elements[parse_device_string(device).task] += math.prod(each["shape"] or ())
    return {
        "variable_devices": devices,
        "other_op_device": placer.place_operation(),
        "total_elements_per_ps_task": elements,
    }


RUNNERS = {
    "device_string_make": device_string_make,
    "device_string_parse": device_string_parse,
    "cluster_invariants": cluster_invariants,
    "cluster_counts": cluster_counts,
    "available_devices": lambda given: cluster_of(given).available_devices,
    "list_devices": list_devices,
    "model_split_device": lambda given: cluster_of(given).worker_device_in_model_split(given["device_index"]),
    "cluster_properties": lambda given: getattr(cluster_of(given), given["property"]),
    "least_loaded_placement": least_loaded_placement,
}

PARTIAL = ("cluster_counts", "least_loaded_placement")
"""The families whose cases may list only some keys of the result."""


def right_counts(given):
    worker = given["cluster"]["worker"]
    return {"total_worker_devices": worker["replicas"] * worker["cpus_per_replica"]}


def right_split_device(given):
    core = given["device_index"] % given["cluster"]["worker"]["devices_per_split"]
    return f"device:TPU_REPLICATED_CORE:{core}"


def right_placement(given):
    """The cases have variables of one size, which go round the servers, or else stay with the worker."""
    ps = given["cluster"]["ps"]
    name, tasks = (ps["name"], ps["replicas"]) if ps["replicas"] else (JobSpec().name, 1)
    turns = range(len(given["variables"]))
    return {"variable_devices": [f"{name}/replica:0/task:{turn % tasks}/device:CPU:0" for turn in turns]}


CORRECTIONS = {
    "cluster_invariants": lambda given: {"error": ClusterError.__name__},
    "cluster_counts": right_counts,
    "model_split_device": right_split_device,
    "least_loaded_placement": right_placement,
}
