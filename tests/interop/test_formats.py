"""distcore's formats against those that TensorFlow and JAX write and read themselves."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from jaxlib import xla_client
from launching import output_of
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.experimental import dtensor
from tensorflow.python.compiler.xla.experimental import xla_sharding

from distcore.sharding import DTensorLayout, DTensorMesh, OpSharding, ShardingSpec, manual_axes

from ..sharding.samples import placement, random_spec

SEEDS = range(200)
CPU = "/job:localhost/replica:0/task:0/device:CPU:"


def test_op_sharding_matches_tensorflow_byte_for_byte():
    for seed in SEEDS:
        spec = random_spec(seed, several_axes=False)
        spec = spec.with_ndim(max(len(spec.dims), 1))  # TensorFlow cannot convert an empty mapping.
        unused = [at for at, axis in enumerate(spec.mesh.axis_names) if axis not in spec.used_axes]
        manual = unused[::-1][: seed % 3]
        theirs = xla_sharding.mesh_split_sharding(spec.mesh.array, list(spec.to_mapping()), manual).proto
        with manual_axes(*manual):
            ours = OpSharding.from_spec(spec, always_tiled=True)
        assert ours.to_bytes() == theirs.SerializeToString()
        assert xla_data_pb2.OpSharding(**ours.to_dict()) == theirs
        assert OpSharding.from_proto(theirs) == ours


def test_untiled_op_shardings_match_tensorflow():
    for ours, theirs in [
        (OpSharding(), xla_sharding.Sharding.replicate()),
        (OpSharding("MANUAL"), xla_sharding.Sharding.manual()),
        (OpSharding.maximal(300), xla_sharding.Sharding.single_device(300)),
    ]:
        assert ours.to_bytes() == theirs.proto.SerializeToString()
        theirs.proto.metadata.add(op_name="ignored")
        assert OpSharding.from_proto(theirs.proto) == ours


def test_maximal_op_sharding_matches_xla():
    theirs = xla_client.HloSharding.from_string("{maximal device=300}").to_proto()
    assert OpSharding.from_proto(theirs) == OpSharding.maximal(300)


def test_op_sharding_and_slices_match_jax(tmp_path):
    specs = [random_spec(seed) for seed in SEEDS]
    shapes = [spec.padded_shape((7,) * len(spec.dims)) for spec in specs]
    ours = [OpSharding.from_spec(spec, logical_ids=True) for spec in specs]
    questions = [
        {
            "ids": spec.mesh.array.tolist(),
            "axes": spec.mesh.axis_names,
            "dims": spec.dims,
            "shape": shape,
            "messages": [op.to_bytes().hex(), op.to_bytes(iota=True).hex()],
        }
        for spec, shape, op in zip(specs, shapes, ours, strict=True)
    ]
    # JAX fixes its device count when it starts, which another test may already have made it do.
    (file := tmp_path / "questions.json").write_text(json.dumps(questions))
    environ = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    with file.open() as stdin:
        script = Path(__file__).with_name("jax_lowering.py")
        output = output_of(sys.executable, script, stdin=stdin, environ=environ)
    for spec, shape, answer in zip(specs, shapes, json.loads(output), strict=True):
        assert answer["equal"] == [True, True], spec
        expected = {device: tuple(slice(*ends) for ends in held) for device, held in answer["slices"]}
        assert placement(spec, shape) == expected
        read = OpSharding.from_bytes(bytes.fromhex(answer["message"])).to_spec(spec.mesh, logical_ids=True)
        assert placement(read, shape) == expected


def test_strings_match_dtensor():
    for seed in SEEDS:
        spec = random_spec(seed, several_axes=False)
        mesh = spec.mesh
        native = dtensor.Mesh(
            list(mesh.axis_names),
            np.arange(mesh.size).reshape(mesh.shape),
            list(range(mesh.size)),
            [f"{CPU}{device}" for device in mesh.device_ids],
        )
        theirs = dtensor.Layout([entry or dtensor.UNSHARDED for entry in spec.dims], native)
        ours = DTensorLayout.from_spec(spec)
        assert str(ours) == theirs.to_string()
        assert dtensor.Layout.from_string(str(ours)) == theirs
        assert DTensorLayout.parse(theirs.to_string()).to_spec() == spec


def test_strings_for_one_of_several_processes_match_dtensor():
    for seed in SEEDS:
        mesh = random_spec(seed).mesh
        share = 1 if mesh.size % 2 else 2
        ids = sorted(mesh.device_ids)
        names = {
            device: f"/job:w/replica:0/task:{at // share}/device:GPU:{at % share}"
            for at, device in enumerate(ids)
        }
        local = ids[-share:]
        text = str(
            DTensorLayout.from_spec(ShardingSpec(mesh, ()), DTensorMesh.from_mesh(mesh, names, local=local))
        )
        theirs = dtensor.Layout.from_string(text)
        assert theirs.to_string() == text
        assert DTensorMesh.parse(theirs.mesh.to_string()).to_mesh(names) == mesh


@pytest.mark.parametrize(
    "text",
    ["m|x=2,y=3|*CPU", f"m|x=1|0|0|{CPU}0|use_xla_spmd", "|x=1|*GPU", "m|x=2|0,1||", f"{CPU}1", "empty_mesh"],
)
def test_other_mesh_forms_match_dtensor(text):
    assert str(DTensorMesh.parse(text)) == dtensor.Mesh.from_string(text).to_string()


@pytest.mark.parametrize(
    "text", ["sharding_specs: mesh:m|x=2|*CPU", f"maximal:true, mesh:{CPU}1", "empty_layout"]
)
def test_other_layout_forms_match_dtensor(text):
    assert str(DTensorLayout.parse(text)) == dtensor.Layout.from_string(text).to_string()
