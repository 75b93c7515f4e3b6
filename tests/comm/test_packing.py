import numpy as np

from distcore.comm.packing import PACK_BYTES, SMALL_BYTES, map_fused
from distcore_numpy.tensors import NumpyOps


def test_small_tensors_share_a_collective_and_large_ones_are_not_copied():
    rng = np.random.default_rng(0)
    sizes = [*rng.integers(1, 100, 150), SMALL_BYTES, *[SMALL_BYTES // 8] * 20]
    tensors = [rng.normal(size=(size, 1)) for size in sizes]
    calls = []

    def double(tensor, packed):
        calls.append((tensor, packed))
        return 2 * tensor

    for result, tensor in zip(map_fused(NumpyOps(), double, tensors), tensors, strict=True):
        np.testing.assert_array_equal(result, 2 * tensor, strict=True)
    assert [packed for _, packed in calls] == [True, True, False]
    assert calls[-1][0] is tensors[150]
    assert max(tensor.nbytes for tensor, _ in calls) <= PACK_BYTES
