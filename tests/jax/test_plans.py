"""Runs the checks of plans and checkpoints in one job, and describes models without any."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from check_jobs import Job, checks_test
from flax import linen
from flax.training.train_state import TrainState
from shared_jobs import RELEASED

import distcore as dc
from distcore.testing import CHECKPOINT_SUITE
from distcore_jax.backend import JaxBackend

from .checks import small_models as small

FILES = [*(Path(__file__).with_name("checks") / f"{n}.py" for n in ("plan", "checkpoint")), *CHECKPOINT_SUITE]
FILES.append(RELEASED)


test_check = checks_test(Job("jax", FILES, 4))


def split_dims(factory, rules):
    layout = dc.Plan(mesh={"model": 2}, rules=rules).apply(JaxBackend.parameters_of(factory), 2)
    return {path: spec.dims.index("model") for path, spec in layout.specs.items() if not spec.is_replicated}


@pytest.mark.parametrize("factory", [small.Bert, small.Gpt2().random_variables], ids=["nnx", "linen"])
def test_attention_splits_by_heads_as_a_whole_or_by_projection(factory):
    expected = {"attn.out.kernel": 0}
    for name in "query", "key", "value":
        expected |= {f"attn.{name}.kernel": 1, f"attn.{name}.bias": 0}
    assert split_dims(factory, {"attn": {"out": "model"}}) == expected
    assert split_dims(factory, {"attn.out": {"in": "model"}, "attn.*": {"out": "model"}}) == expected


def test_a_tied_variable_is_one_parameter_with_both_names():
    (table,) = [each for each in JaxBackend.parameters_of(small.Llama) if small.VOCABULARY in each.shape]
    assert [use.path for use in table.uses] == ["embed.embedding", "output"]


def test_paths_keep_a_field_named_value_and_skip_boxes():
    class Attention(NamedTuple):
        key: object
        value: object

    model = Attention(linen.Partitioned(np.ones(2), (None,)), {"kernel": np.ones((2, 2))})
    assert [each.path for each in JaxBackend.parameters_of(lambda: model)] == ["key", "value.kernel"]


def test_paths_omit_params_also_in_a_train_state_that_holds_all_variables():
    def state():
        return TrainState(0, None, {"params": {"a": {"kernel": np.ones((2, 2))}}}, None, ())

    assert split_dims(state, {"a": {"out": "model"}}) == {"a.kernel": 1}


def test_batch_statistics_are_not_trainable():
    frozen = [each.path for each in JaxBackend.parameters_of(small.ConvNet) if not each.trainable]
    assert frozen == ["norm.mean", "norm.var"]
