"""`AllReduceAlgorithm`: TensorFlow's collective ops, as the engine that every algorithm runs on.

TensorFlow pairs up the ops of different processes by a group key and an instance key, and remembers every
pair of keys with its operation and shape for good. Here the group key stands for the members and the kind of
operation, and the instance key is the number of elements. So keys need no counter, which ranks that trace at
different times would disagree on, and a repeated collective takes no more memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from distcore import CommunicationError, CommunicationTimeoutError, UnsupportedError
from distcore.allreduce import Engine
from distcore.backend import acts_for_owner
from distcore.tensors import Tensor
from distcore_tensorflow.tensors import TensorFlowOps
from distcore_tensorflow.transport import ring
from distcore_tensorflow.transport.failures import cause_of
from distcore_tensorflow.transport.ordering import Sequencer
from distcore_tensorflow.transport.pairs import in_rounds

_MAX_ELEMENTS = (1 << 31) - 1


class TensorFlowEngine(Engine):
    dtypes = ("float16", "bfloat16", "float32", "float64", "int32", "int64")

    def __init__(
        self, ops: TensorFlowOps, sequencer: Sequencer, ranks: Sequence[int], rank: int, lane: int
    ) -> None:
        self._ops = ops
        self._sequencer = sequencer
        self._ranks = tuple(ranks)
        self._index = self._ranks.index(rank)
        self._lane = int(lane)

    def all_reduce(self, tensor: Tensor, op: str, *, overwrite: bool = False) -> Tensor:
        def reduce(flat: Tensor, **keys: Any) -> Tensor:
            return tf.raw_ops.CollectiveReduceV2(input=flat, ordering_token=[], **ring.reducing(op), **keys)

        def launch(wire: Tensor) -> Tensor:
            return self._launch(f"all_reduce ({op})", reduce, wire)

        return tf.reshape(ring.widened(launch, tensor, self._on_gpu(tensor)), self._shape(tensor))

    def broadcast(self, tensor: Tensor, root: int, *, overwrite: bool = False) -> Tensor:
        return self._send(tensor, root, self._ranks)

    def all_gather(self, tensor: Tensor) -> Tensor:
        def gather(flat: Tensor, **keys: Any) -> Tensor:
            return tf.raw_ops.CollectiveGatherV2(input=flat, ordering_token=[], **keys)

        gathered = self._launch("all_gather", _as_bits(gather), tensor)
        return tf.reshape(gathered, self._shape(tensor, len(self._ranks)))

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        if self._on_gpu(stacked):
            return self.all_reduce(stacked, op)[self._index]
        # Only NCCL implements TensorFlow's own op. This sends the same number of bytes.
        return ring.combine(self.all_to_all(stacked), op)

    def all_to_all(self, stacked: Tensor) -> Tensor:
        if self._on_gpu(stacked):  # See `ring` for why this goes through the hosts.
            devices = self._ops.devices
            with tf.device("CPU:0"):
                received = self._exchange_rows(tf.identity(stacked))
            return devices.move(received, devices.of(stacked))
        return self._exchange_rows(stacked)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        result = tf.zeros_like(tensor)
        # A transfer holds both ends until it is over, so all members take the pairs in one order.
        for source, target in in_rounds(pairs):
            if source == target == self._index:
                result = tensor
            elif self._index in (source, target):
                sent = self._send(tensor, source, (self._ranks[source], self._ranks[target]))
                result = sent if self._index == target else result
        return result

    def barrier(self) -> None:
        self.all_reduce(tf.zeros(1, tf.int32), "max")

    def _exchange_rows(self, stacked: Tensor) -> Tensor:
        if (size := len(self._ranks)) > ring.MAX_EXCHANGE:
            parts = {}
            for shift in range(size):
                pairs = [(member, (member + shift) % size) for member in range(size)]
                parts[(self._index - shift) % size] = self.permute(
                    stacked[(self._index + shift) % size], pairs
                )
            return tf.stack([parts[member] for member in range(size)])

        def exchange(flat: Tensor, **keys: Any) -> Tensor:
            rows = tf.reshape(flat, (len(self._ranks), -1))
            return tf.raw_ops.CollectiveAllToAllV2(input=rows, ordering_token=[], **keys)

        return tf.reshape(self._launch("all_to_all", _as_bits(exchange), stacked), self._shape(stacked))

    def _send(self, tensor: Tensor, root: int, ranks: tuple[int, ...]) -> Tensor:
        def transfer(flat: Tensor, **keys: Any) -> Tensor:
            if root == self._index:
                return tf.raw_ops.CollectiveBcastSendV2(input=flat, **keys)
            return tf.raw_ops.CollectiveBcastRecvV2(shape=tf.shape(flat), T=flat.dtype, **keys)

        sent = self._launch(f"broadcast from rank {self._ranks[root]}", _as_bits(transfer), tensor, ranks)
        return tf.reshape(sent, self._shape(tensor))

    def _on_gpu(self, tensor: Tensor) -> bool:
        """TensorFlow keeps int32 in host memory, out of NCCL's reach."""
        return not self._ops.on_cpu(tensor) and tensor.dtype is not tf.int32

    def _shape(self, tensor: Tensor, *leading: int) -> Any:
        return (*leading, *self._ops.shape(tensor)) or tf.zeros(0, tf.int32)

    def _launch(
        self, name: str, op: Callable[..., Tensor], tensor: Tensor, ranks: tuple[int, ...] | None = None
    ) -> Tensor:
        ranks = ranks or self._ranks
        elements = tensor.shape.num_elements()
        if elements is not None and elements > _MAX_ELEMENTS:
            raise UnsupportedError(
                f"{name}: TensorFlow's engine takes at most {_MAX_ELEMENTS} elements, not {elements}. "
                "Split the tensor."
            )
        on_gpu = self._on_gpu(tensor)
        flat = tf.reshape(tensor, [-1])
        # A traced op runs after its call has left the lane, and so perhaps beside another thread's.
        stream = self._lane, acts_for_owner()

        def send() -> Tensor:
            with tf.device("GPU:0" if on_gpu else "CPU:0"):
                return op(
                    flat,
                    group_size=len(ranks),
                    group_key=ring.key(ring.AMONG_PROCESSES, ranks, stream, name, flat.dtype.name, on_gpu),
                    instance_key=tf.size(flat) if elements is None else elements,
                    communication_hint=ring.hint(on_gpu),
                )

        def collective() -> list[Tensor]:
            # The ops crash on an empty tensor, which the core cannot rule out before a traced size is known.
            return [tf.cond(tf.size(flat) > 0, send, lambda: flat) if elements is None else send()]

        try:
            return self._sequencer.run(collective, [flat], timed=True)[0]
        except tf.errors.OpError as error:
            late = isinstance(error, tf.errors.DeadlineExceededError)
            raise (CommunicationTimeoutError if late else CommunicationError)(
                f"{name} among ranks {list(ranks)} failed on rank {self._ranks[self._index]}. "
                f"TensorFlow, whose tasks are the ranks, reports: {cause_of(error)}"
            ) from None


def _as_bits(move: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let an op that only moves data take bfloat16, which most of them lack."""

    def moved(flat: Tensor, **keys: Any) -> Tensor:
        if flat.dtype is not tf.bfloat16:
            return move(flat, **keys)
        return tf.bitcast(move(tf.bitcast(flat, tf.float16), **keys), tf.bfloat16)

    return moved
