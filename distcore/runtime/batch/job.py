"""One call of `BatchAllReduce`, from packing its tensors to returning their sums."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from distcore import activity
from distcore.allreduce import Peers
from distcore.allreduce.bucketing import Pipeline
from distcore.allreduce.bundles import Bundle, BundleOps
from distcore.backend import gather_entries
from distcore.control.checks import Description
from distcore.runtime.batch.inputs import CALLER, ReductionInputs, spread_entries
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.sparse import Entries


class BatchReduction:
    """Packs when it is made, and communicates only in `run`, which another thread may call."""

    def __init__(
        self,
        devices: Peers,
        pipeline: Pipeline,
        batch: ReductionInputs,
        description: Description,
        *,
        overwrite: bool,
        snapshot: bool,
    ) -> None:
        self._description = description
        self._devices = devices
        self._pipeline = pipeline
        self._form = batch.form
        ops = devices.ops
        self._processes = ops.link.processes if isinstance(ops, BundleOps) else devices
        self._site = None if self._processes.ops.is_tracing() else activity.calling_site()
        dense = [Bundle(ops, parts) if isinstance(ops, BundleOps) else parts[0] for parts in batch.dense]
        with self._exact():
            self._packed = pipeline.pack(ops, dense, overwrite=overwrite, snapshot=snapshot)
            self._entries = [_joined(self._processes.ops, p, batch.form.devices[0]) for p in batch.sparse]

    def run(self, delay: bool = False) -> list[Tensor]:
        """Return the sums in the order that `Form.rows` takes."""
        processes, pipeline = self._processes, self._pipeline
        # Packing would hide a difference in shapes, and a sparse tensor would meet a dense one in silence.
        with processes.call(CALLER, self._site) as call, self._exact():
            call.adopt(self._description)
            dense = pipeline.reduce(self._devices, self._packed, delay)
            columns = [tensor.parts if isinstance(tensor, Bundle) else [tensor] for tensor in dense]
            for own in self._entries:
                entries = gather_entries(processes, pipeline.reduction, own, self._devices.size)
                columns.append(spread_entries(processes.ops, entries, self._form.devices))
        return list(itertools.chain.from_iterable(columns))

    def release(self, copied: bool) -> None:
        """Give the buffers back. `copied` says that the sums were copied out, and nobody holds them."""
        self._pipeline.recycle(self._devices.ops, self._packed, copied)

    def _exact(self) -> contextlib.AbstractContextManager[object]:
        return self._processes.ops.exact() if self._form.is_wide else contextlib.nullcontext()


def _joined(ops: TensorOps, parts: Sequence[Entries], device: Any) -> Entries:
    """Return the entries of a process's devices, in their order, in new memory on one of them."""
    with ops.devices.scope(device):
        indices = ops.concat([ops.devices.move(part.indices, device) for part in parts])
        values = ops.concat([ops.devices.move(part.values, device) for part in parts])
    return Entries(indices, values, parts[0].shape)
