"""Which models a load between PyTorch and another framework refuses until it is told where they flatten."""

import itertools

import numpy as np
import pytest
import safetensors.numpy

import distcore as dc


@pytest.fixture(scope="module")
def rt():
    with dc.init("numpy", devices_per_process=3) as rt:
        yield rt


def layers(prefix, widths, window=()):
    return {f"{prefix}{n}": (*window, *pair) for n, pair in enumerate(itertools.pairwise(widths))}


def model(convolutions, dense, decoder=()):
    return layers("conv", convolutions, (1, 1)) | layers("fc", dense) | layers("up", decoder, (1, 1))


@pytest.mark.parametrize(
    ("kernels", "doubted"),
    [
        pytest.param(model([1, 6, 16], [400, 120, 84, 10]), "fc0", id="LeNet"),
        pytest.param(model([3, 32], [128, 128, 10]), "fc0", id="as wide as the image"),
        pytest.param(model([3, 128, 32, 32], [128, 10]), "fc0", id="as wide as an earlier convolution"),
        pytest.param(model([3, 32], [512, 10, 512], [32, 3]), "fc0", id="autoencoder"),
        pytest.param(model([4, 16], [16 * 9 + 5, 7]), "fc0", id="image beside other features"),
        pytest.param(model([], [10, 512], [32, 16, 3]), "fc0", id="generator"),
        pytest.param(model([3, 16, 32, 64], [64, 128, 10]), None, id="pooled"),
        pytest.param(model([3, 48], [48, 192, 48, 12]), None, id="vision transformer"),
        pytest.param(model([], [784, 128, 10]), None, id="no convolution"),
    ],
)
def test_a_layer_that_may_be_beside_an_image_is_not_guessed(rt, tmp_path, kernels, doubted):
    saved = {f"{name}.kernel": np.ones(shape, "f") for name, shape in kernels.items()}
    safetensors.numpy.save_file(saved, tmp_path / "model.safetensors")
    like = {f"{name}.weight": np.zeros(shape[::-1], "f") for name, shape in kernels.items()}
    if doubted:
        with pytest.raises(dc.CheckpointError, match=rf"'{doubted}\.weight' may .* flattened image"):
            dc.checkpoint.load(rt, tmp_path, like)
    loaded = dc.checkpoint.load(rt, tmp_path, like, flattened={} if doubted else None)
    assert all(array.all() for array in loaded.values())


@pytest.mark.parametrize("dims", [("data", None), (None, "data")])
def test_features_are_reordered_into_any_shards(rt, tmp_path, dims):
    kernel = np.arange(4 * 5 * 2 * 7, dtype="f").reshape(4, 5, 2, 7)
    saved = {"conv.kernel": np.ones((1, 1, 3, 2), "f"), "fc.kernel": kernel.reshape(40, 7)}
    safetensors.numpy.save_file(saved, tmp_path / "model.safetensors")
    weight = rt.shard(np.zeros((7, 40), "f"), dc.ShardingSpec(rt.mesh(data=-1), dims))
    like = {"conv.weight": np.zeros((2, 3, 1, 1), "f"), "fc.weight": weight}
    with pytest.raises(dc.CheckpointError, match="no image of 3 channels"):
        dc.checkpoint.load(rt, tmp_path, like, flattened={"fc": {"in": 3}})
    with pytest.raises(dc.ArgumentError, match="matches no layer"):
        dc.checkpoint.load(rt, tmp_path, like, flattened={"head": {"in": 2}})
    dc.checkpoint.load(rt, tmp_path, like, flattened={"fc": {"in": 2}})
    np.testing.assert_equal(np.asarray(weight), kernel.transpose(3, 2, 0, 1).reshape(7, 40))
