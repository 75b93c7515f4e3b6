"""The memory of results is used again, but never while anything can still see it, and not without limit."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from distcore.tensors.buffers import allocate, empty_result, free_idle

MIB = 1 << 20
BYTE = np.dtype(np.uint8)


@pytest.fixture(autouse=True)
def nothing_idle():
    free_idle()


def test_memory_returns_only_with_its_last_view():
    array = empty_result((MIB,), BYTE)
    view = array[5:]
    del array
    assert free_idle() == 0
    del view
    assert MIB <= free_idle() < 2 * MIB


def test_a_result_takes_idle_memory_of_its_size():
    empty_result((2, MIB), BYTE)
    kept = empty_result((MIB // 2,), np.dtype(np.float32))
    assert (free_idle(), kept.ctypes.data % 64, kept.flags.writeable) == (0, 0, True)


def test_idle_memory_is_bounded():
    arrays = [empty_result((50 * MIB,), BYTE) for _ in range(8)]
    del arrays
    assert 0 < free_idle() <= 256 * MIB
    for size in range(1, 40):  # Sizes that never come again push each other out.
        empty_result((4 * MIB + size,), BYTE)
    assert free_idle() <= 40 * MIB


def test_a_size_that_cannot_be_had_is_an_error():
    with pytest.raises(MemoryError):
        allocate(1 << 63)


def test_threads_never_hold_the_same_results():
    def churn(mark):
        random, held = np.random.default_rng(mark), []
        for _ in range(300):
            size = int(random.choice([100, 1 << 16, 1 << 17]))
            address, release = allocate(size)
            ctypes.memset(address, mark, size)
            held.append((address, size))
            if len(held) > 3:
                address, size = held.pop(random.integers(len(held)))
                assert ctypes.string_at(address, size) == bytes([mark]) * size
                ctypes.CFUNCTYPE(None, ctypes.c_void_p)(release)(address)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, [1, 2, 3]))
