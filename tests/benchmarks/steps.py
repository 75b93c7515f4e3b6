"""The models and batches of the training rows, in NumPy, so that every contender starts alike.

Each takes plain SGD steps at `RATE` on the mean loss over the global batch: the squared error, or the
Llama's cross-entropy. Weights are [in, out].
"""

from types import SimpleNamespace

import numpy as np

RATE = 0.01
CHECKED_STEPS = 3

LAYERS, FEATURES, ROWS_PER_RANK = 6, 2048, 32
"""The perceptron: dense layers with biases, and tanh after each."""

BLOCKS, WIDTH, HEADS, HIDDEN, SEQUENCES, LENGTH = 4, 512, 8, 2048, 4, 64
"""The transformer. A block adds ``out(attention(query, key, value))`` of its normalised input, and then
``down(gelu(up))`` of the normalised sum. Attention is causal, gelu exact, and the layer norms have an
epsilon of 1e-5 and no parameters. `SEQUENCES` is the global batch."""

LLAMA = SimpleNamespace(vocabulary=4096, width=256, heads=8, hidden=688, rows=8, length=128)
"""It has RMS norms, rotary positions, a gated perceptron, no biases, and a tied output layer. On PyTorch it
is that of transformers, with its own weights and AdamW."""


def _dense(rng, inputs, outputs):
    weight = rng.standard_normal((inputs, outputs), np.float32) / np.float32(inputs**0.5)
    return weight, rng.standard_normal(outputs, np.float32) / 100


def perceptron(processes):
    """Return each layer's (weight, bias), and the global (inputs, targets)."""
    rng = np.random.default_rng(0)
    layers = [_dense(rng, FEATURES, FEATURES) for _ in range(LAYERS)]
    return layers, tuple(rng.standard_normal((2, processes * ROWS_PER_RANK, FEATURES), np.float32))


def transformer():
    """Return each block's {name: (weight, bias)}, and the global (inputs, targets)."""
    rng = np.random.default_rng(0)
    sizes = dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH))
    sizes |= {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    blocks = [{name: _dense(rng, *size) for name, size in sizes.items()} for _ in range(BLOCKS)]
    return blocks, tuple(rng.standard_normal((2, SEQUENCES, LENGTH, WIDTH), np.float32))


def llama(count):
    """Return the embedding, each block's {name: weight}, and the global (tokens, next tokens)."""
    rng, width = np.random.default_rng(0), LLAMA.width
    sizes = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    sizes |= {"gate": (width, LLAMA.hidden), "up": (width, LLAMA.hidden), "down": (LLAMA.hidden, width)}
    blocks = [{name: _dense(rng, *size)[0] for name, size in sizes.items()} for _ in range(count)]
    tokens = rng.integers(LLAMA.vocabulary, size=(LLAMA.rows, LLAMA.length + 1), dtype=np.int32)
    return _dense(rng, LLAMA.vocabulary, width)[0], blocks, (tokens[:, :-1].copy(), tokens[:, 1:].copy())


def rotations():
    """Return the cosines and sines of the Llama's positions, as [position, 1, half a head]."""
    speeds = 10000.0 ** -np.linspace(0, 1, LLAMA.width // LLAMA.heads // 2, endpoint=False)
    angles = (np.arange(LLAMA.length)[:, None, None] * speeds).astype(np.float32)
    return np.cos(angles), np.sin(angles)
