"""What manual functions and variables make of the values that users hand them."""

import numpy as np
import pytest

import distcore as dc


@pytest.fixture
def rt():
    with dc.init("numpy", devices_per_process=4) as runtime:
        yield runtime


@pytest.fixture
def rows(rt):
    return dc.ShardingSpec(rt.mesh(x=4), ["x"])


def test_a_python_number_does_not_widen_the_result(rt, rows):
    array = np.arange(5, dtype=np.float32)
    scaled = rt.manual(lambda x, s: x * s, [rows, dc.ShardingSpec(rows.mesh, [])], rows)
    for number in (2.0, 3, 0.5, True):
        np.testing.assert_array_equal(rt.gather(scaled(array, number)), array * number, strict=True)
    with pytest.raises(dc.ShardingError, match=r"argument at \[0\]"):
        scaled(1.0, 2.0)


def test_one_result_may_have_its_spec_in_a_list(rt, rows):
    for specs in (rows, [rows], (rows,)):
        assert rt.gather(rt.manual(np.negative, specs, specs)(np.arange(3))).tolist() == [0, -1, -2]


def test_a_call_does_not_read_the_stacked_variables_of_earlier_calls(rt, rows):
    first, second = (dc.StackedVariable(rt.variable(np.full((4, 1), i), rows)) for i in (1, 2))
    read = rt.manual(lambda variable: variable.value(), rows, rows)
    assert rt.gather(read(first)).tolist() == [1] * 4
    first.reshard(dc.ShardingSpec(dc.Mesh({"other": 4}), ["other"]))
    assert rt.gather(read(second)).tolist() == [2] * 4


def test_an_integer_variable_takes_exactly_the_integers_that_fit(rt, rows):
    counts = rt.variable(np.zeros(3, np.uint8), rows)
    assert rt.gather(counts.assign_add(1)).tolist() == [1] * 3
    with pytest.raises(dc.ShardingError, match="uint8, which cannot hold -1"):
        counts.assign(-1)
    with pytest.raises(dc.ShardingError, match=f"int32, which cannot hold {2**40}"):
        rt.variable(np.zeros(2, np.int32)).assign(np.array([1, 2**40]))
