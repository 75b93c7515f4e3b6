"""The contract between the core and a plugin. Optional parts are in `checkpoints`, `draws` and `roles`."""

from distcore.activity import calling_line, is_user_code, lending_line
from distcore.backend.contract import Backend
from distcore.backend.defaults import NestTraining
from distcore.backend.discovery import BackendInfo
from distcore.backend.drift import (
    LastSteps,
    Replica,
    find_drift,
    is_comparison_due,
    project,
    summarize_replicas,
)
from distcore.backend.examples import exchange_examples, pack_examples
from distcore.backend.exchanges import broadcast_in_place, gather_entries, gather_uneven
from distcore.backend.heap import Heap
from distcore.backend.job import Job
from distcore.backend.network import Lane, Network, Partition
from distcore.backend.patching import Patch
from distcore.backend.scopes import capture_scopes
from distcore.backend.sharding import Body, Flow, Program, Region, Sharding
from distcore.backend.training import Feed, ShardedBatches, Step, Training
from distcore.backend.worker import Worker
from distcore.comm.group import first_difference
from distcore.comm.packing import fill_buckets, group_indices
from distcore.control.checks.prediction import Predictor
from distcore.control.threads import acts_for_owner, require_owner_thread
from distcore.hooks import hookimpl
from distcore.imports import after_import
from distcore.parallel import Layout, ParallelModel
from distcore.parallel.fsdp import FSDP_MIN_ELEMENTS
from distcore.parameters import Parameter, Use, head_size_of, projection_role, use_by_name
from distcore.sharding.tiled import Tiling
from distcore.tensors.devices import LocalDevices
from distcore.tensors.sparse import Entries
from distcore.variables import PlacedVariable
from distcore.variables.storage import Storage, Update, Write
from distcore.variables.wrapper import Placement

__all__ = [
    "FSDP_MIN_ELEMENTS",
    "Backend",
    "BackendInfo",
    "Body",
    "Entries",
    "Feed",
    "Flow",
    "Heap",
    "Job",
    "Lane",
    "LastSteps",
    "Layout",
    "LocalDevices",
    "NestTraining",
    "Network",
    "ParallelModel",
    "Parameter",
    "Partition",
    "Patch",
    "PlacedVariable",
    "Placement",
    "Predictor",
    "Program",
    "Region",
    "Replica",
    "ShardedBatches",
    "Sharding",
    "Step",
    "Storage",
    "Tiling",
    "Training",
    "Update",
    "Use",
    "Worker",
    "Write",
    "acts_for_owner",
    "after_import",
    "broadcast_in_place",
    "calling_line",
    "capture_scopes",
    "exchange_examples",
    "fill_buckets",
    "find_drift",
    "first_difference",
    "gather_entries",
    "gather_uneven",
    "group_indices",
    "head_size_of",
    "hookimpl",
    "is_comparison_due",
    "is_user_code",
    "lending_line",
    "pack_examples",
    "project",
    "projection_role",
    "require_owner_thread",
    "summarize_replicas",
    "use_by_name",
]
