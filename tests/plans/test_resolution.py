import fnmatch
import random

import pytest

from distcore.errors import PlanError
from distcore.parameters import Parameter, Use, use_by_name
from distcore.plans import Plan

M, D = "model", "data"


def named(path, *shape, tied=(), **more):
    names = (name.rpartition(".")[::2] for name in (path, *tied))
    uses = tuple(use_by_name(*name, shape, weight_is_out_first=True) for name in names)
    return Parameter(shape, "float32", uses, **more)


def dims(rules, *parameters, model=2, data=2, **settings):
    layout = Plan({D: -1, M: model}, rules, **settings).apply(parameters, model * data)
    return [layout.specs[parameter.path].dims for parameter in parameters]


TORCH = (named("b.0.up.weight", 8, 4), named("b.0.up.bias", 8))
FLAX = (named("b.0.up.kernel", 4, 8), named("b.0.up.bias", 8))


@pytest.mark.parametrize(
    ("rules", "torch", "flax", "bias"),
    [
        ({"*.up": {"out": M}}, (M, None), (None, M), (M,)),
        ({"*.up": {"in": M}}, (None, M), (M, None), (None,)),
        ({"*.up": {"in": D, "out": M}}, (M, D), (D, M), (M,)),
        ({"*.up": {"out": [M, D]}}, ((M, D), None), (None, (M, D)), ((M, D),)),
        ({"*.up.weight": {"out": M}}, (M, None), (None, M), (M,)),
        ({"*.bias": {}, "*.up": {"out": M}}, (M, None), (None, M), (None,)),
        ({"b.[0-3].*": {}, "*.up": {"out": M}}, (None, None), (None, None), (None,)),
        ({"*.weight": {}, "*.up": {"in": M}}, (None, None), (None, None), (None,)),
    ],
)
def test_one_rule_drives_both_conventions(rules, torch, flax, bias):
    assert dims(rules, *TORCH) == [torch, bias]
    assert dims(rules, *FLAX) == [flax, bias]


@pytest.mark.parametrize("pattern", ["*.up", "*.up.weight", "b.*", "*"])
def test_a_list_is_in_the_frameworks_order_and_the_bias_follows(pattern):
    assert dims({pattern: [M, "-"]}, *TORCH) == [(M, None), (M,)]
    assert dims({pattern: [M, "-"]}, *FLAX) == [(M, None), (None,)]


def test_tied_parameters_take_the_first_rule_on_any_use():
    model = named("embed.weight", 50257, 8, tied=["head.weight"]), named("head.bias", 50257)
    assert dims({"head": {"in": M}, "embed": {"in": M}}, *model) == [(None, M), (None,)]
    assert dims({"embed": {"in": M}}, *model) == [(M, None), (M,)]


def test_an_attention_layer_is_split_as_a_whole():
    def of(child, name, shape, own, heads):
        uses = Use(f"attn.{child}", name, *own), Use("attn", f"{child}.{name}", out_dim=heads)
        return Parameter(shape, "float32", uses)

    model = (
        of("query", "kernel", (8, 2, 4), (0, 1), 1),
        of("query", "bias", (2, 4), (None, 0), 0),
        of("out", "kernel", (2, 4, 8), (0, 2), 0),
        of("out", "bias", (8,), (None, 0), None),
    )
    expected = [(None, M, None), (M, None), (M, None, None), (None,)]
    assert dims({"attn": {"out": M}}, *model) == expected
    assert dims({"*.query.weight": {"out": M}, "*.out.weight": {"in": M}}, *model) == expected


def test_heads_stay_whole():
    query = named("attn.q.weight", 576, 64, head=(0, 64))
    assert dims({"*.q": {"out": M}}, query, model=3) == [(M, None)]
    for rule in ({"out": M}, [M, "-"], {"out": [M, D]}):
        with pytest.raises(PlanError, match=r"rule '\*.q'.*'attn.q.weight' through.*288.*64.*9 heads"):
            dims({"*.q": rule}, query)
    assert dims({"*.q": {"in": M}}, query, fsdp=D) == [(D, M)]
    assert dims({"*.q": {"out": D}}, query) == [(D, None)]
    assert dims({"*.q": {"out": M, "head_size": 32}}, query) == [(M, None)]
    with pytest.raises(PlanError, match="through an attention head"):
        dims({"o": {"in": M, "head_size": 64}}, named("o.weight", 128, 576))


@pytest.mark.parametrize(
    ("shape", "rule", "expected"),
    [
        ((1023,), {}, (None,)),
        ((1024,), {}, (D,)),
        ((), {}, ()),
        ((50257, 768), {}, (None, D)),
        ((3, 101, 7), {}, (None, D, None)),
        ((64, 64), [M, "-"], (M, D)),
        ((64, 64), ["-", D], (None, D)),
        ((2048,), [M], (M,)),
    ],
)
def test_fsdp(shape, rule, expected):
    assert dims({"p": rule}, named("p", *shape, trainable=False), fsdp=D) == [expected]


@pytest.mark.parametrize(
    ("pattern", "rule", "message"),
    [
        ("*.upp", {}, "matches no layer.*nearest path is 'b.0.up'"),
        ("b.*.upp", {}, "nearest path is 'b.0.up'"),
        ("*.UP", {}, "nearest path is 'b.0.up'"),
        ("b.0.up.wieght", {}, "nearest path is 'b.0.up.weight'"),
        ("up", {}, r"Did you mean '\*.up'"),
        ("b.0", {}, r"Did you mean 'b.0.\*'"),
        ("batch", [D], "Move batch to the top"),
        ("*.up", [M], r"for 1 dimensions, but 'b.0.up.weight' has 2: its shape is \(8, 4\)"),
        ("*.bias", [M, "-"], "'b.0.up.bias' has 1"),
        ("*.bias", {"in": M}, "can split nothing.*no known input features"),
        ("norm", {"out": M}, "can split nothing.*'norm.scale'"),
        ("pos", [M, "-"], "can split nothing.*not its layer's weight"),
    ],
)
def test_a_bad_rule_is_named_with_its_file(tmp_path, pattern, rule, message):
    (tmp_path / "p.toml").write_text(Plan({D: 1, M: 2}, {pattern: rule}).to_toml())
    with pytest.raises(PlanError, match=message) as caught:
        Plan.from_file(tmp_path / "p.toml").apply([*TORCH, named("norm.scale", 4), named("pos.t", 4, 4)], 2)
    assert str(caught.value).startswith(f"{tmp_path}/p.toml: rule {pattern!r}: ")


def test_odd_models():
    assert Plan().apply([], 2).is_data_parallel
    with pytest.raises(PlanError, match="has no parameters"):
        dims({"*": {}})
    with pytest.raises(PlanError, match="2 parameters have the path 'a'"):
        dims({}, named("a", 1), named("a", 2))


def test_random_globs_agree_with_fnmatch():
    rng = random.Random(0)
    paths = sorted({".".join(rng.choices(["a", "ac", "0", "[", "]"], k=3)) for _ in range(40)})
    model = [Parameter((4,), "float32", (Use("", path, out_dim=0),)) for path in paths]
    pieces = ["*", "*", "*", "?", ".", "a", "c", "[a0]", "[!a]", "[", "]"]
    for _ in range(200):
        globs = ("".join(rng.choices(pieces, k=rng.randint(2, 4))) + rng.choice("a0]?") for _ in range(4))
        axes = {glob: rng.choice([M, D]) for glob in globs if fnmatch.filter(paths, glob)}
        expected = [(next((axes[g] for g in axes if fnmatch.fnmatchcase(p, g)), None),) for p in paths]
        assert dims({glob: {"out": axis} for glob, axis in axes.items()}, *model) == expected
