import pytest

from distcore.errors import ShardingError
from distcore.sharding import DTensorLayout, DTensorMesh, Mesh, ShardingSpec

from .samples import random_spec

A, B = "/job:w/replica:0/task:0/device:CPU:0", "/job:w/replica:0/task:1/device:CPU:0"
PAIR = f"m|x=2,y=1|0,1|0,1|{A},{B}"


@pytest.mark.parametrize(
    "text",
    [
        PAIR,
        f"{PAIR}|use_xla_spmd",
        f"|x=2|0,1|1|{B}|{A},{B}",
        f"|x=2|0,1|1|{B}|{A},{B}|use_xla_spmd",
        f"|x=2|4,5|4,5|{A},{A}",
        "|x=2|0,1||",
        A,
        "empty_mesh",
    ],
)
def test_mesh_strings_round_trip(text):
    assert str(DTensorMesh.parse(text)) == text


@pytest.mark.parametrize(
    ("text", "dims"),
    [
        (f"sharding_specs:unsharded,x, mesh:{PAIR}", (None, "x")),
        (f"sharding_specs: mesh:{PAIR}", ()),
        (f"maximal:true, mesh:{A}", ()),
        ("empty_layout", ()),
    ],
)
def test_layout_strings_round_trip(text, dims):
    layout = DTensorLayout.parse(text)
    assert (str(layout), layout.dims) == (text, dims)


def test_specs_round_trip():
    for seed in range(100):
        spec = random_spec(seed, several_axes=False)
        back = DTensorLayout.parse(str(DTensorLayout.from_spec(spec))).to_spec()
        assert (back, back.dims) == (spec, spec.dims)


def test_the_order_of_a_mesh_survives_in_the_device_names():
    mesh, names = Mesh({"x": 2}, [7, 3], name="m"), {3: A, 7: B}
    text = str(DTensorMesh.from_mesh(mesh, names, local=[3]))
    assert text == f"m|x=2|0,1|1|{A}|{B},{A}"
    assert DTensorMesh.parse(text).to_mesh(names) == mesh
    assert DTensorMesh.parse(text).to_mesh().device_ids == (1, 0)


def test_other_forms_become_meshes():
    assert DTensorMesh.parse("m|x=2,y=3|*GPU").to_mesh() == Mesh({"x": 2, "y": 3}, name="m")
    assert DTensorMesh.parse(f"|x=2|4,5|5|{B}").to_mesh() == Mesh({"x": 2}, [4, 5])
    assert DTensorMesh.parse("/device:GPU:3").to_mesh() == Mesh({"device": 1}, [3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a device name"),
        ("m|x=2|0,1", "not a DTensor mesh"),
        ("m|x|*CPU", "name=size"),
        ("m|x=two|*CPU", "Expected a number"),
        ("m|x=999999999|*CPU", "at most"),
        ("m|x=2,x=2|*CPU", "used twice"),
        ("m|unsharded=2|*CPU", "cannot name an axis"),
        (f"m|x=2|1,0|0|{A}", "consecutive"),
        (f"m|x=2|0,1|2|{A}", "distinct global ids"),
        (f"m|x=3|0,1,2|0,1|{A},{B}", "equally many"),
        (f"m|x=2|0,1|0,1|{A}", "2 ids and 1 devices"),
        (f"m|x=2|0,1|0|{A}|{A}", "all 2 global devices"),
        (f"m|x=2|0,1|0,1|{A},/device:GPU:0", "one type"),
        ("m|x=2|0,1|0,1|/device:GPU:0,/device:GPU:0", "must be distinct"),
    ],
)
def test_bad_mesh_strings_are_refused(text, message):
    with pytest.raises(ShardingError, match=message):
        DTensorMesh.parse(text)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DTensorLayout.parse(f"sharding_specs:x mesh:{PAIR}"), "comma after every entry"),
        (lambda: DTensorLayout.parse(f"maximal:true, mesh:{PAIR}"), "not a DTensor layout"),
        (lambda: DTensorLayout.parse(f"sharding_specs:x,x, mesh:{PAIR}"), "used twice"),
        (lambda: DTensorLayout.parse(f"sharding_specs:z, mesh:{PAIR}"), "no axis 'z'"),
        (lambda: DTensorLayout().to_spec(), "no devices"),
        (lambda: DTensorLayout.from_spec(ShardingSpec(Mesh({"a": 2, "b": 2}), [("a", "b")])), "one axis per"),
        (lambda: DTensorMesh.from_mesh(Mesh({"a,b": 2})), "cannot name an axis"),
        (lambda: DTensorMesh.from_mesh(Mesh({"a": 2}, name="a|b")), "cannot name a mesh"),
        (lambda: DTensorMesh.from_mesh(Mesh({"a": 2}), {0: A}), r"no name for the devices \[1\]"),
        (lambda: DTensorMesh.parse(PAIR).to_mesh({0: A}), "no id for"),
    ],
)
def test_bad_conversions_are_refused(call, message):
    with pytest.raises(ShardingError, match=message):
        call()
