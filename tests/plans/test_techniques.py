"""A technique is one class in the core and one module in a plugin, and all are applied in one order."""

import sys

import attrs
import numpy as np
import pytest

import distcore as dc
from distcore import Plan, PlanError, UnsupportedError
from distcore.backend import ParallelModel, Parameter, Use
from distcore.parallel import order
from distcore.parallel.keys import Key
from distcore.parallel.technique import Technique

PARAMETERS = [Parameter((64, 64), "float32", (Use(name, "weight", 1, 0),)) for name in ("up", "down")]
UP = {"up": {"out": "model"}}


class Stages(Technique):
    name = "stages"
    keys = (Key("stages", lambda value, context: context.read_axes(value)[0]),)

    def reserved_axes(self, settings):
        return [settings["stages"]] if "stages" in settings else []


@attrs.define(slots=False)
class Recorder(ParallelModel):
    techniques = "recorded_steps"
    calls: list = attrs.Factory(list)

    def parameters(self):
        return PARAMETERS

    def store(self):
        self.calls.append("store")


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Return a function that writes a plugin's steps."""
    monkeypatch.syspath_prepend(tmp_path)
    (package := tmp_path / Recorder.techniques).mkdir()

    def write(*names):
        for name in names:
            (package / f"{name}.py").write_text(f"def apply(model): model.calls.append({name!r})")

    yield write
    for name in [name for name in sys.modules if name.startswith(Recorder.techniques)]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("plan", "roles"),
    [
        (Plan(), {"data": "data"}),
        (Plan(fsdp="data"), {"data": "fsdp"}),
        (Plan(rules={"up": {"out": "data"}}), {"data": "fsdp"}),
        (Plan({"data": 2, "shard": 2}, fsdp="shard"), {"data": "data", "shard": "fsdp"}),
        (Plan({"data": 2, "model": 2}, UP, "data"), {"data": "fsdp", "model": "tensor"}),
        (Plan({"data": 4, "model": 1}, UP), {"data": "data"}),
        (Plan({"data": 2, "model": 2}), {"data": "data"}),
    ],
)
def test_each_axis_gets_its_role(plan, roles):
    assert plan.apply(PARAMETERS, 4).roles == roles


def test_a_new_technique_needs_nothing_but_its_class_and_its_step(monkeypatch, tmp_path, steps):
    with pytest.raises(PlanError, match="Unknown key 'stages'"):
        Plan(stages="stage")
    monkeypatch.setattr(order, "TECHNIQUES", (Stages(), *order.TECHNIQUES))
    plan = Plan({"stage": 2, "rows": 2, "model": 2}, UP, "rows", stages="stage")
    (path := tmp_path / "plan.toml").write_text(plan.to_toml())
    assert Plan.from_file(path) == plan != Plan(plan.mesh, UP, "rows")
    assert plan.batch_axes == ("rows",)
    with dc.init("numpy", devices_per_process=8) as rt, pytest.raises(UnsupportedError, match="needs stages"):
        rt.distribute({"up": {"weight": np.ones((64, 64))}}, plan)
    steps("stages", "tensor", "fsdp", "data")
    (model := Recorder()).apply(plan.apply(PARAMETERS, 8))
    assert model.calls == ["store", "stages", "tensor", "fsdp", "data"]


def test_a_technique_that_a_backend_lacks_is_refused_before_anything_changes(steps):
    steps("data")
    with pytest.raises(UnsupportedError, match="needs fsdp"):
        (model := Recorder()).apply(Plan(fsdp="data").apply(PARAMETERS, 2))
    model.apply(Plan().apply(PARAMETERS, 2))
    assert model.calls == ["store", "data"]
