"""An asynchronous worker's share of the input."""

from typing import Any

import numpy as np

from distcore.backend import Training
from distcore.cluster import Cluster, InfeedContext
from distcore.tensors import Tensor


class WorkerShare:
    """Stands in for a one-process `Training` wherever batches are cut, and cuts them between the workers."""

    rows = None
    batches_look_whole = False

    def __init__(self, whole: Training, cluster: Cluster) -> None:
        self._whole = whole
        self._worker = cluster.rank
        self.batch_shards = cluster.world_size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def shards_of(self, rank: int) -> list[int]:
        return [self._worker]

    def infeed(self) -> InfeedContext:
        return InfeedContext(self._worker, self.batch_shards)

    def shard_rows(self, rows: Tensor | np.ndarray) -> Tensor:
        if len(rows.shape):
            share = rows.shape[0] // self.batch_shards
            rows = rows[self._worker * share : (self._worker + 1) * share]
        return self._whole.shard_rows(rows)

    def mark_padding(self, batch: Any, real: np.ndarray) -> Any:
        own = np.split(real, self.batch_shards)[self._worker]
        return batch if own.all() else self._whole.mark_padding(batch, own)

    def shard_source(self, source: Any, feed: Any) -> Any:
        return feed
