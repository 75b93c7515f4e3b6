import pickle
import random
import re
import sys
from pathlib import Path

import pytest
from launching import output_of

from distcore.cluster import Device
from distcore.errors import PlanError
from distcore.plans import Plan

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples" / "plans"
TEXT = """fsdp = "data"  # café
[mesh]
data = -1
model = 2
[rules]
"*.up" = { out = "model" }
"embed.weight" = ["model", "-"]
"""
PLAN = Plan({"data": -1, "model": 2}, {"*.up": {"out": "model"}, "embed.weight": ["model", "-"]}, fsdp="data")
MESH = "[mesh]\ndata = -1\nmodel = 2\n"
RULES = MESH + "[rules]\n"


@pytest.fixture
def read(tmp_path):
    def read(contents):
        (tmp_path / "plan.toml").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return Plan.from_file(tmp_path / "plan.toml")

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_endings_read_alike(read, encoding, newline):
    assert read(TEXT.replace("\n", newline).encode(encoding)) == PLAN


def test_a_plan_is_a_value(read):
    plan = read("version = 1\n" + TEXT)
    copy = pickle.loads(pickle.dumps(plan))
    assert {plan, copy, PLAN, eval(repr(plan)), Plan(plan.mesh, plan.rules, plan.fsdp, plan.batch)} == {PLAN}
    assert copy.source == plan.source != PLAN.source
    assert Plan(plan.mesh, dict(reversed(plan.rules.items())), "data") != plan
    assert Plan(dict(reversed(plan.mesh.items())), plan.rules, "data") != plan
    plan.rules["*.up"]["out"] = "data"
    assert plan == PLAN
    with pytest.raises(AttributeError):
        plan.fsdp = None


def test_no_mesh_means_data_parallel(read):
    assert read('fsdp = "data"') == Plan({"data": -1}, fsdp="data")
    assert read("# The defaults.") == Plan()


@pytest.mark.parametrize("name", ["data", "fsdp", "hybrid", "tensor"])
def test_examples_round_trip(read, name):
    plan = Plan.from_file(EXAMPLES / f"{name}.toml")
    assert read(plan.to_toml()) == plan


def test_random_plans_round_trip(read):
    rng = random.Random(0)
    for _ in range(200):
        names = ["".join(rng.choices("ab.*[]{#\"'\\= é😀", k=rng.randint(1, 40))) + str(i) for i in range(7)]
        a, b, c = names[:3]
        values = [{}, [], {"in": a, "out": [b, c]}, {"out": b, "head_size": 8}, [None, (c, a), "-", b]]
        plan = Plan(
            {a: -1, b: 2, c: 1},
            {pattern: rng.choice(values) for pattern in names[3 : rng.randint(3, 7)]},
            fsdp=rng.choice([None, a]),
            batch=rng.choice([None, [], b, [c, a]]),
        )
        assert read(plan.to_toml()) == plan


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2\nnovelty = 1", "version 2.*Upgrade"),
        ("\ufeff\r\n", "is empty"),
        ("```toml", "Markdown fence"),
        ('version = "1"', "version must be an integer"),
        ("reshard_after_forward = 0", "reshard_after_forward: Give true or false, not 0"),
        ("[mesh]\ndata = 2\nreshard_after_forward = false", "Move reshard_after_forward to the top"),
        ('fsbp = "data"', "Unknown key 'fsbp'. Did you mean 'fsdp'"),
        ("[rule]", "Did you mean 'rules'"),
        ("data = 2", r"goes below \[mesh\]"),
        ('head = { out = "data" }', r"goes below \[rules\]"),
        ('fsdp = "dta"', "fsdp: The mesh has no axis 'dta'. Did you mean 'data'"),
        ("fsdp = true", "fsdp: True is not the name of an axis"),
        ('fsdp = ["data"]', "Name one axis"),
        ('batch = ["data", "data"]', "batch: Axis 'data' is used twice"),
        (MESH + 'fsdp = "data"', "Move fsdp to the top"),
        (MESH + "version = 1", "Move version to the top"),
        (RULES + 'fsdp = "data"', "Move fsdp to the top"),
        (MESH + '[rules.head]\nout = "model"\nfsdp = "data"', "Move fsdp to the top"),
        ("[mesh]", "1 to 32 axes"),
        ("[mesh]\ndata = 0", "'data' has size 0"),
        ("[mesh]\ndata = 2.0", "must be an integer"),
        ("[mesh]\na = -1\nb = -1", "'a' and 'b'"),
        ("[mesh]\na = 9999999999", "at most 1048576 devices"),
        ("[mesh]\n- = 2", "means unsplit"),
        ('[mesh]\n"\\u001b" = 2', "printable"),
        ("[[rules]]", "rules: Give a table"),
        (RULES + 'a = { out = "modle" }', "rule 'a': The mesh has no axis 'modle'. Did you mean 'model'"),
        (RULES + 'a = { oot = "model" }', "rule 'a': Unknown key 'oot'. Did you mean 'out'"),
        (RULES + 'a = { in = "model", out = "model" }', "used twice"),
        (RULES + 'a = ["model", ["data", "model"]]', "used twice"),
        (RULES + "a = { out = [] }", "names no axis"),
        (RULES + "a = { head_size = 4 }", "Add in or out"),
        (RULES + 'a = { in = "model", head_size = 0 }', "at least 1"),
        (RULES + 'a = "model"', "A rule is a table"),
        (RULES + 'a.mlp.up = { out = "model" }', "in quotes: 'a.mlp.up'"),
        (RULES + 'attn.out = { in = "model" }', "in quotes: 'attn.out'"),
        (RULES + 'embed.weight = ["model", "-"]', "in quotes: 'embed.weight'"),
        (RULES + '*.up = { out = "model" }', "line 5.*Put the pattern in quotes"),
        (RULES + "a = { out = model }", "Put names in quotes"),
        (RULES + "a = { out = “model” }", "curly quotes"),
        (RULES + 'a = { out: "model" }', "Write ="),
        (RULES + "a = {}\na = {}", "once"),
        (b"\n# caf\xe9", "Line 2 is not UTF-8"),
        pytest.param("a = " + "[" * 100_000, "nest at most 16", id="deep list"),
        pytest.param("a" + ".a" * 100_000 + " = 1", "nest at most 16", id="deep key"),
        pytest.param("[mesh]\na = 0x" + "f" * 100_000, "too long", id="long number"),
        pytest.param('a = "' + '\\"' * 100_000, "not valid TOML", id="open string"),
        pytest.param("#" * 2_000_000, "at most 1048576 bytes", id="large file"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(read, tmp_path, text, message):
    with pytest.raises(PlanError, match=f"^{re.escape(str(tmp_path))}/plan.toml: .*{message}") as caught:
        read(text)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 600


def test_mangled_files_raise_only_plan_errors(read):
    rng = random.Random(1)
    refused = 0
    for _ in range(500):
        pieces = re.findall(r"\w+|\W", TEXT)
        for _ in range(rng.randint(1, 3)):
            pieces[rng.randrange(len(pieces))] = rng.choice([*pieces, "", "1979-05-27", "nan", "[[]]", "'''"])
        try:
            read("".join(pieces))
        except PlanError:
            refused += 1
    assert 250 < refused < 500


def test_paths_that_are_no_file(tmp_path):
    for path, message in [(tmp_path / "x", "x: There is no such"), (tmp_path, "directory"), (0, "the path")]:
        with pytest.raises(PlanError, match=message):
            Plan.from_file(path)


@pytest.mark.parametrize(
    ("axes", "settings", "expected"),
    [
        ("data model", {}, "data"),
        ("shard data model", {"fsdp": "shard"}, "shard data"),
        ("data model", {"fsdp": "model"}, "data"),
        ("a model b", {}, "a b"),
        ("model", {}, ""),
        ("data model b", {"batch": ["b", "data"]}, "data b"),
        ("data model", {"batch": []}, ""),
    ],
)
def test_batch_axes(axes, settings, expected):
    plan = Plan(dict.fromkeys(axes.split(), 2), {"a": {"out": "model"}}, **settings)
    assert plan.batch_axes == tuple(expected.split())


def test_the_mesh_fits_the_devices(read):
    plan = read(TEXT)
    assert plan.mesh_over(6).array.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert plan.mesh_over([Device(i, i, 0, host=i % 2) for i in range(4)]).array.tolist() == [[0, 2], [1, 3]]
    for count, message in [
        (3, "multiple of 2 devices, but there are 3"),
        (0, "least 1"),
        (10**12, "at most"),
    ]:
        with pytest.raises(PlanError, match=f"plan.toml: .*{message}"):
            plan.mesh_over(count)


def test_importing_plans_loads_no_parser():
    code = "import sys, distcore.plans, distcore.cli; print({'tomllib', 'safetensors'} & set(sys.modules))"
    assert output_of(sys.executable, "-c", code, timeout=60) == "set()\n"


def test_reshard_after_forward_is_written_only_if_false(tmp_path):
    assert Plan(fsdp="data", reshard_after_forward=True).to_toml() == 'fsdp = "data"\n\n[mesh]\ndata = -1\n'
    plan = Plan(fsdp="data", reshard_after_forward=False)
    (tmp_path / "plan.toml").write_text(plan.to_toml())
    assert Plan.from_file(tmp_path / "plan.toml") == plan != Plan(fsdp="data")
    assert not plan.reshard_after_forward
    assert not plan.apply([], 2).reshard_after_forward
    assert not Plan(reshard_after_forward=False).splits_model
