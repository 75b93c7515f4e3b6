"""What the three versions of one model share. Its inputs have their channels last."""

import numpy as np

_RNG = np.random.default_rng(0)
TOKENS = _RNG.integers(11, size=(2, 3), dtype=np.int32)
TEXT = _RNG.normal(size=(2, 3, 8)).astype(np.float32)
IMAGE = _RNG.normal(size=(2, 5, 6, 4)).astype(np.float32)
IMAGE_LAYERS = ("conv", "up", "depthwise", "batch", "group")
TEXT_LAYERS = ("square", "dense", "line", "layer", "rms", "attn", "stack")
RATE, MOMENTUM, EPSILON, NORM_EPSILON = 0.05, 0.9, 1e-12, 1e-3


def starting_values(shape, number, seed):
    """All differ, so that no wrong layout passes, and all are positive, as variances must be."""
    return np.random.default_rng([seed, number]).uniform(0.05, 0.6, shape).astype(np.float32)
