"""Running one function on all of a process's devices at once."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures

import tensorflow as tf

from distcore.backend import Job, require_owner_thread
from distcore_tensorflow import _private
from distcore_tensorflow.mesh import Grid
from distcore_tensorflow.transport.failures import failure_behind
from distcore_tensorflow.transport.ordering import Sequencer


class Launcher:
    """A thread for each device, because each waits in its collectives for the others."""

    def __init__(self, devices: int, sequencer: Sequencer | None) -> None:
        # Optimizing a function once for each device takes longer than eager code gains by it.
        self._threads = futures.ThreadPoolExecutor(devices, "distcore-device", _private.skip_graph_optimizer)
        self._sequencer = sequencer
        self._lock = threading.Lock()

    def close(self) -> None:
        """End the threads."""
        self._threads.shutdown(wait=False)

    def run(
        self, function: Callable[..., list[tf.Tensor]], grid: Grid, inputs: Sequence[dict[int, tf.Tensor]]
    ) -> list[dict[int, tf.Tensor]]:
        """Call a `LocalCode` function. Each input and result has a tensor for each local device, by id."""
        require_owner_thread("A sharded operation")
        cancellation = _private.CancellationManager()
        errors: list[tf.errors.OpError] = []

        def work(device: int, place: int, name: str) -> list[tf.Tensor]:
            try:
                with tf.device(name):
                    run = cancellation.get_cancelable_function(function)
                    return run(tf.constant(place), tf.constant(0), *(shards[device] for shards in inputs))
            except tf.errors.OpError as error:
                errors.append(error)
                cancellation.start_cancel()
                return []

        def launch() -> list[list[tf.Tensor]]:
            return list(self._threads.map(work, grid.local_ids, grid.local_places, grid.local_names))

        with self._lock:
            results = self._sequencer.run(launch, [], timed=True) if self._sequencer else launch()
        errors.sort(key=lambda error: isinstance(error, tf.errors.CancelledError))  # The cause goes first.
        if errors and (failure := failure_behind(errors[0], f"A collective on {grid.mesh!r}")):
            raise Job.explain(failure)
        if errors:
            raise errors[0]
        return [dict(zip(grid.local_ids, shards, strict=True)) for shards in zip(*results, strict=True)]
