import functools
from pathlib import Path

import keras
import pytest
import small_models as models

from distcore import Plan
from distcore.errors import PlanError
from distcore.testing import check_names, run_checks
from distcore_tensorflow.backend import TensorFlowBackend

FILE = Path(__file__).with_name("plan_checks.py")


@functools.cache
def report():
    return run_checks("tensorflow", FILE, processes=4, timeout=580)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", check_names(FILE))
def test_in_a_job(name):
    report().require(name)


def splits(factory, rules):
    layout = Plan({"model": 2}, rules).apply(TensorFlowBackend.parameters_of(factory), 2)
    return {path: spec.dims for path, spec in layout.specs.items() if not spec.is_replicated}


def test_attention_splits_by_heads_as_a_whole_or_by_projection():
    by_projection = {"attn.attention_output": {"in": "model"}, "attn.*": {"out": "model"}}
    expected = {"attn.attention_output.kernel": ("model", None, None)}
    for name in ("query", "key", "value"):
        expected |= {f"attn.{name}.kernel": (None, "model", None), f"attn.{name}.bias": ("model", None)}
    assert splits(models.bert, {"attn": {"out": "model"}}) == expected
    assert splits(models.bert, by_projection) == expected
    with pytest.raises(PlanError, match="through an attention head"):
        splits(models.bert, {"attn.query.kernel": ["-", "-", "model"]})


def test_a_tied_weight_answers_to_both_its_paths():
    assert splits(models.Gpt2, {"lm_head": ["model", "-"]}) == {"wte": ("model", None)}


def test_describing_a_model_takes_none_of_its_memory():
    def huge():
        return keras.Sequential([keras.Input((1 << 20,)), keras.layers.Dense(1 << 20, name="wide")])

    shapes = {parameter.path: parameter.shape for parameter in TensorFlowBackend.parameters_of(huge)}
    assert shapes == {"wide.kernel": (1 << 20, 1 << 20), "wide.bias": (1 << 20,)}
