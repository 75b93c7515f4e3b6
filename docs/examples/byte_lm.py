"""What the three training examples share: options, model sizes, initial weights, batches and checkpoints.

The model is a pre-norm transformer over bytes. Its layers have these names on every framework:

    embed, position                      embeddings
    blocks.N.attn_norm, blocks.N.mlp_norm
    blocks.N.attn.query, .key, .value    dense, without bias
    blocks.N.attn.out                    dense
    blocks.N.mlp.up, .down               dense, with an exact GELU between
    norm, head
"""

import argparse
import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import distcore as dc

VOCABULARY = 256
CONTEXT = 64
WIDTH = 64
HEADS = 4
BLOCKS = 2
NORM_EPSILON = 1e-5
BATCH = 24
LEARNING_RATE = 3e-3
# Tiny, because Keras adds it before Adam's bias correction and the others after.
ADAM_EPSILON = 1e-12


def parse_options(description: str | None) -> argparse.Namespace:
    """Read the command line. In the result, `text` holds bytes and `reduction` keywords of `distribute`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="text to learn (default: Python's own help)"
    )
    parser.add_argument(
        "--steps", type=int, default=100, metavar="N", help="steps from the start of training (default: 100)"
    )
    parser.add_argument("--checkpoint", metavar="DIR", help="a folder or URL to save to and resume from")
    parser.add_argument(
        "--save-every", type=int, default=20, metavar="N", help="steps between checkpoints (default: 20)"
    )
    parser.add_argument(
        "--plan", type=Path, metavar="FILE", help="a plan, as in plans/ (default: data parallel)"
    )
    parser.add_argument("--all-reduce", metavar="SPEC", help="how gradients are summed, such as xring#2")
    parser.add_argument("--compression", choices=("fp16", "bf16"), help="send gradients at half precision")
    parser.add_argument("--defer", action="store_true", help="apply each gradient one step late")
    options = parser.parse_args()
    chosen = {"algorithm": options.all_reduce, "compression": options.compression, "defer": options.defer}
    options.reduction = {name: value for name, value in chosen.items() if value}
    if min(options.steps, options.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")
    try:
        text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(text) <= CONTEXT:
        parser.error(f"{options.text} has {len(text)} bytes; give a text of more than {CONTEXT}")
    options.text = np.frombuffer(text, np.uint8)
    return options


def initial_matrix(layer: str, inputs: int, outputs: int) -> np.ndarray:
    """Return the starting weights, as [inputs, outputs], of the dense or embedding layer at a dotted path.

    Biases start at zero, and the scales of norms at one.
    """
    generator = np.random.default_rng(zlib.crc32(layer.encode()))
    return generator.normal(0.0, 0.02, (inputs, outputs)).astype(np.float32)


def batches(options: argparse.Namespace, done: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each step's global batch of (bytes, next bytes), both int32 of shape [BATCH, CONTEXT]."""
    for step in range(done, options.steps):
        starts = np.random.default_rng(step).integers(len(options.text) - CONTEXT, size=(BATCH, 1))
        windows = options.text[starts + np.arange(CONTEXT + 1)].astype(np.int32)
        yield windows[:, :-1], windows[:, 1:]


def steps(rt: dc.Runtime, options: argparse.Namespace, state: dict) -> Iterator[tuple[int, tuple]]:
    """Yield the number and the batch of each step that is left.

    With --checkpoint, the state is first restored in place, whichever framework saved it, and then saved
    between steps and at the end. The loop keeps its latest loss there.
    """
    if options.checkpoint is None:
        yield from enumerate(batches(options), 1)
        return
    with dc.checkpoint.Manager(rt, options.checkpoint, every=options.save_every, keep=2) as manager:
        done, _ = manager.restore(state)
        if done and rt.rank == 0:
            print(f"resumed after step {done}", flush=True)
            if done >= options.steps:
                print(f"final loss: {state['loss']:.7f}", flush=True)
        for step, batch in enumerate(batches(options, done), done + 1):
            yield step, batch
            manager.maybe_save(step, state)
        manager.finish(max(done, options.steps), state)


def report(options: argparse.Namespace, step: int, loss: float) -> None:
    """Show progress. Steps count from 1."""
    if step == 1 or step % 10 == 0:
        print(f"step {step}/{options.steps}  loss {loss:.4f}", flush=True)
    if step == options.steps:
        print(f"final loss: {loss:.7f}", flush=True)
