"""The copies of torchrun's variables that `distcore run` sets, so that other libraries see the same job.

A further variable records that they are copies. distcore's own detection then ignores them, and so does
accelerate in a process that has called `dc.init`.
"""

import functools
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from distcore.cluster.address import Address
from distcore.errors import ClusterError
from distcore.imports import after_import

_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")
_RECORD = "_DISTCORE_TORCH_VARIABLES"
"""It lacks the usual prefix, so that it stays when a program removes ``DISTCORE_*`` for a child."""
_ACCELERATE = "accelerate.state"


def describe(cluster: Any, node: int, master: Address) -> dict[str, str]:
    """Return the variables for the rank that sees this `Cluster`. PyTorch's store will listen at `master`."""
    ranks = (cluster.rank, cluster.world_size, cluster.local_rank, cluster.local_world_size)
    values = (*ranks, node, master.host, master.port)
    variables = dict(zip(_NAMES, map(str, values), strict=True))
    return variables | {_RECORD: _summary(variables)}


def without_any(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment without the variables of an outer torchrun or `distcore run`."""
    names = (*_NAMES, _RECORD)
    return {k: v for k, v in environ.items() if k not in names and not k.startswith("TORCHELASTIC_")}


def without_ours(environ: Mapping[str, str]) -> Mapping[str, str]:
    """Return an environment without the copies. Values that someone else has set since then stay."""
    return without_any(environ) if _are_ours(environ) else environ


def hide_from_accelerate() -> None:
    """Keep accelerate, and so the Trainer of transformers, from distributing what distcore distributes.

    It would take the variables as an order to shard its data loaders and to wrap its models.
    """
    if not _are_ours(os.environ):
        return
    module = sys.modules.get(_ACCELERATE)
    if module and module.PartialState._shared_state.get("backend") not in (None, "xla"):
        raise ClusterError(
            "accelerate has joined this job before dc.init, and would shard the data and average gradients "
            "too. Call dc.init before making an Accelerator or TrainingArguments, which then act as in one "
            "process. To have accelerate distribute the training, start the job with torchrun."
        )
    _patch_accelerate()


def _summary(environ: Mapping[str, str]) -> str:
    return ":".join(str(environ.get(name)) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))


def _are_ours(environ: Mapping[str, str]) -> bool:
    return environ.get(_RECORD) == _summary(environ)


@functools.cache
def _patch_accelerate() -> None:
    after_import(_ACCELERATE, _hide_during_setup)


def _hide_during_setup(module: ModuleType) -> None:
    set_up = module.PartialState.__init__

    @functools.wraps(set_up)
    def set_up_alone(self: Any, *args: Any, **kwargs: Any) -> None:
        reads_variables = not self._shared_state and _are_ours(os.environ)
        hidden = {name: os.environ.pop(name) for name in _NAMES if reads_variables and name in os.environ}
        try:
            set_up(self, *args, **kwargs)
        finally:
            os.environ.update(hidden)

    module.PartialState.__init__ = set_up_alone
