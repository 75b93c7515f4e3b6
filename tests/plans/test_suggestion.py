import random

import pytest

from distcore.parameters import Parameter, use_by_name
from distcore.plans import Plan
from distcore.plans.memory import memory_of
from distcore.plans.suggestion import enough_devices, suggest


def named(path, *shape, dtype="float32", **more):
    use = use_by_name(*path.rpartition(".")[::2], shape, weight_is_out_first=True)
    return Parameter(shape, dtype, (use,), **more)


def memory(plan, model, devices, optimizer="adam"):
    return memory_of(plan, model, plan.apply(model, devices), optimizer)


def transformer(layers, heads, vocabulary):
    width = 16 * heads
    model = [named("embed.weight", vocabulary, width), named("position[0]", 64, width)]
    for i in range(layers):
        model += [named(f"h.{i}.attn.{name}.weight", width, width, head=(0, 16)) for name in "qkv"]
        model += [named(f"h.{i}.attn.o.weight", width, width, head=(1, 16))]
        model += [named(f"h.{i}.up.weight", 4 * width, width), named(f"h.{i}.up.bias", 4 * width)]
        model += [named(f"h.{i}.down.weight", width, 4 * width), named(f"h.{i}.norm.weight", width)]
    return model


@pytest.mark.parametrize(("optimizer", "slots"), [("adam", 2), ("momentum", 1), ("sgd", 0)])
def test_memory_counts_padding_dtypes_and_frozen_parameters(optimizer, slots):
    model = [
        named("a.weight", 101, 64),
        named("a.bias", 101, dtype="bfloat16"),
        named("frozen.weight", 64, 64, dtype="float8_e4m3", trainable=False),
    ]
    found = memory(Plan({"data": 2, "model": 2}, {"a": {"out": "model"}}, "data"), model, 4, optimizer)
    trained = 51 * 32 * 4 + 51 * 2
    assert (found.parameters, found.gradients, found.optimizer) == (trained + 2048, trained, trained * slots)
    assert found.gathered == {"a": 2 * 51 * 64 * 4, "frozen": 4096}
    assert found.total == trained * (2 + slots) + 2048 + 2 * 51 * 64 * 4


def test_memory_counts_every_layer_that_is_kept_gathered():
    model = [named("a.weight", 64, 64), named("b.weight", 32, 64), named("c.weight", 32, 64)]
    kept, dropped = (memory(Plan(fsdp="data", reshard_after_forward=x), model, 2) for x in (False, True))
    assert kept.total - dropped.total == 2 * 32 * 64 * 4


def test_a_rules_split_over_the_fsdp_axis_is_not_gathered():
    plan = Plan({"model": 2}, {"a": {"out": "model"}}, fsdp="model")
    assert list(memory(plan, [named("a.weight", 64, 64), named("b.weight", 64, 64)], 2).gathered) == ["b"]


def test_each_step_is_taken_only_when_the_last_does_not_fit():
    model = transformer(2, 4, 50257)
    whole, shared = (memory(plan, model, 8) for plan in (Plan(), Plan(fsdp="data")))
    assert suggest(model, 8, whole.total, "adam") == Plan()
    assert suggest(model, 8, whole.total - 1, "adam") == Plan(fsdp="data")
    tensor = Plan({"data": -1, "model": 2}, {"embed": {"in": "model"}}, fsdp="data")
    assert suggest(model, 8, shared.total - 1, "adam") == tensor
    assert suggest(model, 8, shared.stored - 1, "adam") is None
    assert enough_devices(model, 8, 100, "adam") is None


def test_random_suggestions_apply_and_fit():
    rng = random.Random(0)
    with_rules = 0
    for _ in range(40):
        model = transformer(rng.randint(1, 3), rng.choice([3, 4, 8]), rng.choice([11, 257, 5003]))
        devices = rng.choice([1, 2, 3, 4, 6, 16])
        budget = int(memory(Plan(fsdp="data"), model, devices).total * rng.uniform(0.6, 1.1))
        if suggest(model, devices, budget, "adam") is None:
            devices = enough_devices(model, devices, budget, "adam")
            assert suggest(model, devices - 1, budget, "adam") is None
        plan = suggest(model, devices, budget, "adam")
        assert memory(plan, model, devices).total <= budget
        with_rules += bool(plan.rules)
    assert with_rules > 5
