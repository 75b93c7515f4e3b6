"""Steps of a deep Llama where shared memory cannot help: on the framework's own engine, as between hosts."""

import attrs
from race import BOTH, KEPT_HEAP, PINNED, Contender, Row
from rows_steps_tensorflow import ALIKE

BLOCKS, TARGET = 12, 0.97
PLACES = {"no shared memory": {}, "two hosts 1 ms apart": {"hosts": True, "delayed": True}}


def _peer(name, job, trial, *settings, environ=KEPT_HEAP):
    return Contender(name, job, trial, TARGET, settings or [{}], PINNED, environ)


def _torch(name, trial, *settings):
    peer = _peer(name, "joining:torch_distributed", f"steps_llama:{trial}", *settings)
    return attrs.evolve(peer, pinnings=BOTH)


def _xla(*ways):
    return _peer("XLA", "joining:jax_distributed", "steps_jax_native:train", *({"way": way} for way in ways))


_DTENSOR = _peer(
    "DTensor", "steps_tensorflow_dtensor:multi_client", "steps_tensorflow_dtensor:llama", environ=ALIKE
)
TRIALS = {
    "torch": "steps_llama:with_distcore",
    "jax": "steps_jax:train",
    "tensorflow": "steps_tensorflow:llama",
}
PEERS = {
    "torch": {
        "data-parallel": _torch(
            "DistributedDataParallel", "data_parallel", {"bucket_cap_mb": 25}, {"bucket_cap_mb": 8}
        ),
        "fsdp": _torch("fully_shard", "fully_sharded", {"reshard_after_forward": False}),
        "tensor-parallel": _torch("parallelize_module", "tensor_parallel"),
    },
    "jax": {"data-parallel": _xla("jit", "fused"), "fsdp": _xla("gathered"), "tensor-parallel": _xla("jit")},
    "tensorflow": {
        "data-parallel": _peer(
            "MultiWorkerMirroredStrategy",
            "joining:multi_worker",
            "steps_tensorflow:llama_multi_worker",
            *({"bytes_per_pack": size} for size in (4 << 20, 0)),
        ),
        "fsdp": _DTENSOR,
        "tensor-parallel": _DTENSOR,
    },
}


def _row(backend, layout, place):
    ours = Contender(
        "distcore",
        f"joining:distcore_{backend}",
        TRIALS[backend],
        pinnings=PINNED,
        environ={"DISTCORE_SHARED_MEMORY": "0"},
        apart=True,
    )
    contenders, arguments = [ours, PEERS[backend][layout]], {"layout": layout, "blocks": BLOCKS}
    return Row(backend, f"Llama, {layout}, {place}", contenders, arguments, **PLACES[place])


ROWS = [_row(backend, layout, place) for place in PLACES for backend in PEERS for layout in PEERS[backend]]
