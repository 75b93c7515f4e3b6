"""Training steps on TensorFlow."""

from race import KEPT_HEAP, PINNED, Contender, Row

ALIKE = {
    # Whether glibc keeps a step's freed gradients is chance, and would outweigh what the row is to show.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # Both use the GPU, if there is one.
}


def _ours(trial, **options):
    job = "joining:distcore_tensorflow"
    return Contender("distcore", job, f"steps_tensorflow:{trial}", pinnings=PINNED, apart=True, **options)


_BARE = Contender(
    "TensorFlow",
    "joining:alone",
    "steps_tensorflow:perceptron_alone",
    target=0.98,
    pinnings=PINNED,
    environ=ALIKE,
)
_MULTI_WORKER = Contender(
    "MultiWorkerMirroredStrategy",
    "joining:multi_worker",
    "steps_tensorflow:perceptron_multi_worker",
    target=1.3,
    # Each kernel alone, or two together. The default, one pack of all, is far slower than either.
    settings=[{"bytes_per_pack": size} for size in (1 << 20, 32 << 20)],
    tunings=[{}, KEPT_HEAP],
)
_DTENSOR = Contender(
    "DTensor",
    "steps_tensorflow_dtensor:multi_client",
    "steps_tensorflow_dtensor:transformer",
    target=0.97,
    environ=ALIKE,
)

ROWS = [
    Row("tensorflow", "step, one process", [_ours("perceptron", environ=ALIKE), _BARE], processes=1),
    Row("tensorflow", "step, data-parallel", [_ours("perceptron"), _MULTI_WORKER]),
    *(
        Row("tensorflow", f"step, {layout}", [_ours("transformer"), _DTENSOR], {"layout": layout})
        for layout in ("tensor-parallel", "fsdp")
    ),
]
