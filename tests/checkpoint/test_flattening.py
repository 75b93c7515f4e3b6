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
    return layers("Conv_", convolutions, (1, 1)) | layers("fc", dense) | layers("up.Conv_", decoder, (1, 1))


@pytest.mark.parametrize(
    ("kernels", "doubted"),
    [
        pytest.param(model([1, 6, 16], [400, 120, 84, 10]), "fc0", id="LeNet"),
        pytest.param(model([3, 32], [128, 128, 10]), "fc0", id="as wide as the image"),
        pytest.param(model([3, 128, 32, 32], [128, 10]), "fc0", id="as wide as an earlier convolution"),
        pytest.param(model([3, 32], [512, 10, 512], [32, 3]), "fc0", id="autoencoder"),
        pytest.param(model([4, 16], [16 * 9 + 5, 7]), "fc0", id="image beside other features"),
        pytest.param(model([], [10, 512], [32, 16, 3]), "fc0", id="generator"),
        pytest.param(model([], [10, 6272], [129, 64, 1]), "fc0", id="image joined to other channels"),
        pytest.param(model([3, 16, 32, 64], [64, 10]), "fc0", id="pooled, or four pixels of the first"),
        pytest.param(model([3, 48], [48, 192, 10]), "fc1", id="as wide as another dense layer"),
        pytest.param(model([3, 48, 64], [64, 64, 10]), None, id="too narrow for two pixels"),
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


def test_a_norm_on_an_image_is_not_guessed(rt, tmp_path):
    saved = {"Conv_0.kernel": np.ones((1, 1, 3, 4), "f"), "norm.scale": np.arange(12, dtype="f")}
    safetensors.numpy.save_file(saved, tmp_path / "model.safetensors")
    like = {"Conv_0.weight": np.zeros((4, 3, 1, 1), "f"), "norm.weight": np.zeros(12, "f")}
    with pytest.raises(dc.CheckpointError, match=r"'norm\.weight' may .* flattened image"):
        dc.checkpoint.load(rt, tmp_path, like)
    loaded = dc.checkpoint.load(rt, tmp_path, like, flattened={"norm": {"out": 4}})
    np.testing.assert_array_equal(loaded["norm.weight"], saved["norm.scale"].reshape(3, 4).T.ravel())


def test_an_image_is_reordered_without_a_convolution(rt, tmp_path):
    kernel = np.arange(4 * 3 * 7, dtype="f").reshape(4, 3, 7)
    weight = kernel.transpose(2, 1, 0).reshape(7, 12)
    states = {"fc.kernel": kernel.reshape(12, 7)}, {"fc.weight": weight}
    for saved, wanted in itertools.permutations(states):
        safetensors.numpy.save_file(saved, tmp_path / "model.safetensors")
        like = {name: np.zeros_like(array) for name, array in wanted.items()}
        np.testing.assert_equal(dc.checkpoint.load(rt, tmp_path, like, flattened={"fc": {"in": 3}}), wanted)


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


@pytest.mark.parametrize("is_linear", [False, True])
def test_a_name_does_not_decide_the_layout_of_a_square_weight(rt, tmp_path, is_linear):
    square, wide = np.arange(4.0).reshape(2, 2), np.arange(6.0).reshape(2, 3)
    kernels = {"c_proj": square, "c_fc": wide, "time_embed": square}
    saved = {f"{n}.weight": k.T if is_linear or n == "time_embed" else k for n, k in kernels.items()}
    safetensors.numpy.save_file({name: x.copy() for name, x in saved.items()}, tmp_path / "model.safetensors")
    like = {f"{name}.kernel": 0 * kernel for name, kernel in kernels.items()}
    np.testing.assert_equal(list(dc.checkpoint.load(rt, tmp_path, like).values()), list(kernels.values()))
    with pytest.raises(dc.CheckpointError, match="Conv1D or a Linear"):
        dc.checkpoint.load(rt, tmp_path, {"c_proj.kernel": 0 * square}, allow_extra=True)
