"""One framework's own files into another's model, and from an S3 server. Outputs are the oracle."""

import keras
import numpy as np
import obstore
import orbax.checkpoint as ocp
import pytest
import s3_server
import torch
import torch.distributed.checkpoint as dcp
from flax import nnx

import distcore as dc
from distcore.checkpoint.state import places, undo
from distcore.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

IMAGES = np.random.default_rng(0).normal(size=(2, 5, 5, 4)).astype("float32")


class OnTorch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = torch.nn.Conv2d(4, 4, 3), torch.nn.ConvTranspose2d(4, 4, 3)
        self.head = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.up(self.conv(torch.from_numpy(x).movedim(-1, 1))).movedim(1, -1)).detach()


class OnJax(nnx.Module):
    def __init__(self):
        options = {"padding": "VALID", "rngs": nnx.Rngs(0)}
        self.conv, self.up = nnx.Conv(4, 4, (3, 3), **options), nnx.ConvTranspose(4, 4, (3, 3), **options)
        self.head = nnx.Linear(4, 4, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.head(self.up(self.conv(x)))


class OnKeras(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.up = keras.layers.Conv2D(4, 3), keras.layers.Conv2DTranspose(4, 3, name="up")
        self.head = keras.layers.Dense(4)
        self(IMAGES)

    def call(self, x):
        return self.head(self.up(self.conv(x)))


MODELS = {"torch": OnTorch, "jax": OnJax, "tensorflow": OnKeras}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder, and the output of the model in each of its checkpoints."""
    folder = tmp_path_factory.mktemp("saved")
    first, second, third = OnTorch(), OnJax(), OnKeras()
    torch.save(first.state_dict(), folder / "model.pt")
    dcp.save(first.state_dict(), checkpoint_id=folder / "distributed")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", nnx.state(second))
    third.save_weights(folder / "model.weights.h5")
    models = {"model.pt": first, "distributed": first, "orbax": second, "model.weights.h5": third}
    return folder, {name: np.asarray(model(IMAGES)) for name, model in models.items()}


@pytest.mark.parametrize("backend", MODELS)
def test_each_format_loads_into_each_framework(saved, backend):
    folder, outputs = saved
    with dc.init(backend) as rt:
        for name, expected in outputs.items():
            model = dc.checkpoint.load(rt, folder / name, MODELS[backend](), transpose_kernel={"up": False})
            np.testing.assert_allclose(model(IMAGES), expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("channels", [4, 3])
@pytest.mark.parametrize("flag", [False, True])
def test_a_transposed_convolution_without_its_layer_is_right_or_refused(tmp_path, flag, channels):
    flax = nnx.ConvTranspose(4, channels, (3, 2), padding="VALID", transpose_kernel=flag, rngs=nnx.Rngs(0))
    kernel, said = np.asarray(flax.kernel[...]), {"transpose_kernel": {"up": flag}}

    def model():
        return torch.nn.ModuleDict({"up": torch.nn.ConvTranspose2d(4, channels, (3, 2), bias=False)})

    def check(weight):
        found = torch.conv_transpose2d(torch.from_numpy(IMAGES).movedim(-1, 1), torch.as_tensor(weight))
        np.testing.assert_allclose(found.movedim(1, -1).detach(), flax(IMAGES), atol=1e-5)

    def load(name, like):
        if channels == 4:
            with pytest.raises(dc.CheckpointError, match=r"transpose_kernel={'up': False}"):
                dc.checkpoint.load(rt, tmp_path / name, like)
        return dc.checkpoint.load(rt, tmp_path / name, like, **(said if channels == 4 else {}))

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", {"up": {"kernel": kernel}})
    with dc.init("jax") as rt:
        dc.checkpoint.save(rt, tmp_path / "nest", {"up": {"kernel": kernel}})
    with dc.init("torch") as rt:
        for name in "orbax", "nest":
            check((loaded := load(name, model())).up.weight)
            check(load(name, model().state_dict())["up.weight"])
            with pytest.raises(dc.CheckpointError, match="transpose_kernel"):
                dc.checkpoint.export(tmp_path / name, tmp_path / "out", layout="torch")
            dc.checkpoint.export(tmp_path / name, tmp_path / "out", layout="torch", overwrite=True, **said)
            check(dc.checkpoint.read(tmp_path / "out")["up.weight"])
        dc.checkpoint.save(rt, tmp_path / "model", loaded)
        dc.checkpoint.save(rt, tmp_path / "weights", loaded.state_dict())
    with dc.init("jax") as rt:
        for name in "model", "weights", "out":
            np.testing.assert_equal(load(name, {"up": {"kernel": 0 * kernel}})["up"]["kernel"], kernel)
            flax.kernel[...] = 0 * kernel
            dc.checkpoint.load(rt, tmp_path / name, {"up": flax}, allow_missing="up.bias")
            np.testing.assert_equal(np.asarray(flax.kernel[...]), kernel)


def test_a_functional_keras_model_loads_into_pytorch_by_its_layers_names(tmp_path):
    ids, layers = keras.Input((3,), dtype="int32"), keras.layers
    x = layers.BatchNormalization(epsilon=1e-5, name="norm")(layers.Embedding(8, 8, name="table")(ids))
    original = keras.Model(ids, layers.Dense(8)(layers.MultiHeadAttention(2, 4, name="mix")(x, x)))
    original.set_weights([np.random.default_rng(n).random(x.shape) for n, x in enumerate(original.weights)])
    original.save(tmp_path / "a.keras")
    nn = torch.nn
    model = nn.ModuleDict({"table": nn.Embedding(8, 8), "norm": nn.BatchNorm1d(8), "head": nn.Linear(8, 8)})
    model["mix"] = nn.MultiheadAttention(8, 2, batch_first=True)
    rename = {"layers.dense.vars.0": "head.weight", "layers.dense.vars.1": "head.bias"}
    with dc.init("torch") as rt:
        dc.checkpoint.load(rt, tmp_path / "a.keras", model.eval(), rename=rename)
    x = model.norm(model.table(batch := torch.tensor([[1, 5, 2]])).mT).mT
    np.testing.assert_allclose(model.head(model.mix(x, x, x)[0]).detach(), original(batch.numpy()), rtol=1e-4)


@pytest.mark.parametrize("multiplier", [1, 2])
def test_a_depthwise_layer_of_keras_loads_into_a_grouped_convolution(tmp_path, multiplier):
    layer = keras.layers.DepthwiseConv2D((3, 2), depth_multiplier=multiplier, name="conv")
    original = keras.Sequential([keras.Input(IMAGES.shape[1:]), layer])
    original.save_weights(path := tmp_path / "a.weights.h5")
    first = torch.nn.Conv2d(4, 4 * multiplier, (3, 2), groups=4)
    second = nnx.Conv(4, 4 * multiplier, (3, 2), feature_group_count=4, padding="VALID", rngs=nnx.Rngs(0))
    for backend, model in ("torch", first), ("jax", second):
        with dc.init(backend) as rt:
            dc.checkpoint.load(rt, path, {"conv": model})
    for found in first(torch.from_numpy(IMAGES).movedim(-1, 1)).movedim(1, -1).detach(), second(IMAGES):
        np.testing.assert_allclose(found, original(IMAGES), atol=1e-5)


def test_a_dense_layer_after_a_flattened_image_is_right_or_refused(tmp_path):
    layers, nn = keras.layers, torch.nn
    conv, head = layers.Conv2D(2, 3, name="conv"), layers.Dense(3, name="head")
    original = keras.Sequential([keras.Input(IMAGES.shape[1:]), conv, layers.Flatten(), head])
    original.save_weights(path := tmp_path / "a.weights.h5")
    model = nn.ModuleDict({"conv": nn.Conv2d(4, 2, 3), "head": nn.Linear(18, 3)})
    with dc.init("torch") as rt:
        with pytest.raises(dc.CheckpointError, match="flattened"):
            dc.checkpoint.load(rt, path, model)
        dc.checkpoint.load(rt, path, model, flattened={"head": {"in": 2}})
    found = model.head(model.conv(torch.from_numpy(IMAGES).movedim(-1, 1)).flatten(1))
    np.testing.assert_allclose(found.detach(), original(IMAGES), atol=1e-5)


def test_each_format_is_read_from_an_object_store(saved, capsys, monkeypatch):
    folder, outputs = saved
    with s3_server.serving() as server:
        bucket = obstore.store.from_url(url := f"s3://{s3_server.BUCKET}")
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            obstore.put(bucket, str(file.relative_to(folder)), file.read_bytes())
        for name in outputs:
            np.testing.assert_equal(dc.checkpoint.read(f"{url}/{name}"), dc.checkpoint.read(folder / name))
            assert main(["checkpoint", "show", f"{url}/{name}"]) == 0
            assert "6 tensors" in capsys.readouterr().out

        def fill_during_an_outage(*arguments):
            server.intercept = lambda *_: s3_server.error(403)
            return fill(*arguments)

        fill = places.Place.fill
        monkeypatch.setattr(places.Place, "fill", fill_during_an_outage)
        monkeypatch.setattr(undo, "IN_MEMORY_BYTES", 10)
        with dc.init("torch") as rt:
            for name, expected in outputs.items():
                server.intercept = None
                model = dc.checkpoint.load(rt, f"{url}/{name}", OnTorch(), transpose_kernel={"up": False})
                np.testing.assert_allclose(model(IMAGES), expected, atol=1e-5, err_msg=name)
