"""The kernel's plain and vector loops, against each other and against NumPy, on arbitrary bits."""

import functools

import ml_dtypes
import numpy as np
import pytest

from distcore.comm.shm._kernel import reduce_rows

COMBINE = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
COUNT = (1 << 16) + 27  # every 16-bit pattern, and a ragged end


def random_rows(n, dtype):
    """Rows at an odd address, as nothing promises the kernel aligned arrays."""
    size = n * COUNT * np.dtype(dtype).itemsize
    return np.random.default_rng(n).integers(0, 256, size + 1, np.uint8)[1:].view(dtype).reshape(n, COUNT)


def both_variants(rows, op):
    plain, vector = (reduce_rows(rows, len(rows), rows.dtype.name, op, vector) for vector in (False, True))
    np.testing.assert_array_equal(np.frombuffer(plain, np.uint8), np.frombuffer(vector, np.uint8))
    return np.frombuffer(plain, rows.dtype)


@pytest.mark.parametrize("op", COMBINE)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_floats_are_combined_in_order_and_rounded_once(dtype, op):
    for n in (1, 2, 3, 7):
        rows = random_rows(n, dtype)
        if rows.itemsize == 2:
            rows[0] = np.arange(COUNT).astype(np.uint16).view(dtype)
        wide = np.float64 if dtype is np.float64 else np.float32
        with np.errstate(all="ignore"):
            total = functools.reduce(COMBINE[op], rows.astype(wide))
            expected = (total / n if op == "mean" else total).astype(dtype)
            np.testing.assert_array_equal(both_variants(rows, op).astype(wide), expected.astype(wide))


@pytest.mark.parametrize("op", ["sum", "min", "max"])
@pytest.mark.parametrize("dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_integers_wrap_and_compare_with_their_sign(dtype, op):
    rows = random_rows(3, dtype)
    np.testing.assert_array_equal(both_variants(rows, op), functools.reduce(COMBINE[op], rows))


@pytest.mark.parametrize(("value", "n"), [(40000, 2), (2**-24, 4)])
def test_a_half_precision_mean_neither_overflows_nor_underflows(value, n):
    np.testing.assert_array_equal(
        both_variants(np.full((n, 50), value, np.float16), "mean"), np.float16(value)
    )
