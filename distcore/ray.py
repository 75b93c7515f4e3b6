"""Starting a job with Ray Train. This module needs the extra ``ray``."""

import os
import secrets
from collections.abc import Callable
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from distcore.cluster import Address
from distcore.cluster import environment as env
from distcore.errors import ArgumentError

__all__ = ["DistcoreTrainer"]


class DistcoreTrainer(DataParallelTrainer):
    """Runs a function on each of Ray Train's workers, where `dc.init` joins them into one job.

    The options are those of Ray's own trainers, such as ``scaling_config`` and ``run_config``.
    """

    def __init__(self, train_loop_per_worker: Callable[..., Any], **options: Any) -> None:
        super().__init__(train_loop_per_worker, backend_config=_Config(), **options)
        if (gpus := self.scaling_config.num_gpus_per_worker) % 1:
            raise ArgumentError(f"Each worker asks for {gpus} of a GPU. Give it a whole number of them.")


class _Config(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(Backend):
    """Does a launcher's work: it tells each worker its place, again after each restart."""

    share_cuda_visible_devices = True
    """So that NCCL can copy between the GPUs of a host. Each rank takes its own by its local rank."""

    def on_training_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        common = {
            env.COORDINATOR: worker_group.execute_single(0, _free_address),
            env.TOKEN: secrets.token_hex(16),
        }
        if gpus := worker_group.get_resources_per_worker().get("GPU"):
            common[env.DEVICES_PER_PROCESS] = str(int(gpus))
        worker_group.execute(_describe_job, common)


def _free_address() -> str:
    context = ray.train.get_context()
    if context.get_local_world_size() == context.get_world_size():
        return str(Address.free())
    return str(Address.free(ray.util.get_node_ip_address()))


def _describe_job(common: dict[str, str]) -> None:
    context = ray.train.get_context()
    place = {
        env.RANK: context.get_world_rank(),
        env.WORLD_SIZE: context.get_world_size(),
        env.LOCAL_RANK: context.get_local_rank(),
        env.LOCAL_WORLD_SIZE: context.get_local_world_size(),
    }
    os.environ.update(common, **{name: str(number) for name, number in place.items()})
