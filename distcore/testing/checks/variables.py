"""Variables and their wrappers."""

from typing import Any

import numpy as np

from distcore.errors import ArgumentError, ShardingError
from distcore.sharding import ShardingSpec
from distcore.testing import Case
from distcore.testing.fixtures import draws, grid, random_array, random_mesh, random_spec
from distcore.variables import StackedVariable, TrackedVariable


def check_reading_and_writing_variables(case: Case) -> None:
    rt = case.rt
    for draw in draws(case, 6):
        array = random_array(case, "int32" if draw == 2 else "float32")
        mesh = random_mesh(case, shuffled=draw % 2 == 1)
        spec, other = (random_spec(case, mesh, array.ndim) for _ in range(2))
        variable = rt.variable(array, spec)
        before = variable.value()
        case.expect(variable.shape == array.shape and variable.spec == spec == rt.spec_of(variable))
        case.placed(variable.assign_add(rt.shard(array, other)), 2 * array, spec, "after assign_add")
        variable.assign_sub(1, read_value=False)
        case.placed(variable.read_value(), np.asarray(2 * array - 1), spec, "after assign_sub")
        case.placed(variable.assign(-array), -array, spec, "after assign")
        case.placed(before, array, spec, "a value read earlier")
        variable.reshard(other)
        case.placed(variable.assign_add(array), array - array, other, "after reshard")


def check_an_ordinary_variable(case: Case) -> None:
    rt = case.rt
    array = case.random((2, 3))
    variable = rt.variable(array)
    case.expect(variable.spec.is_replicated and rt.wrap(variable) is variable)
    case.equal(rt.wrap(variable.raw_var).assign_add(rt.tensor(array)), 2 * array)
    case.equal([variable * 2, 1 - variable], [4 * array, 1 - 2 * array])
    case.equal([rt.backend.ops.xp.abs(variable), np.asarray(variable)], [abs(2 * array), 2 * array])
    case.expect(variable.dtype == variable.raw_var.dtype)
    with case.raises(NotImplementedError, "scatter_add"):
        _ = variable.scatter_add
    with case.raises(ShardingError, r"shape \(2, 3\), not \(3, 2\)"):
        variable.assign(array.T)
    with case.raises(ShardingError, "int32 and the value is float"):
        rt.variable(np.zeros(2, np.int32)).assign(0.5)
    with case.raises(ArgumentError, "not a variable"):
        rt.wrap("weights")


def check_the_sharding_of_a_native_variable_is_read(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    spec, array = ShardingSpec(mesh, ["y", "x"]), case.random((2, mesh.size))
    native = rt.variable(array, spec).raw_var
    case.expect(rt.spec_of(native) == spec == rt.wrap(native).spec)
    case.placed(rt.wrap(native).value(), array, spec)


def check_an_annotation_reshards_a_variable_in_place(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    array = case.random((5, 2))
    variable = rt.variable(array)
    case.equal(rt.mesh_split(variable, mesh, ["x", "y"]), array)
    case.expect(variable.spec.is_replicated)
    case.expect(rt.mesh_split(variable, mesh, ["x", "y"], use_sharding_op=False) is variable)
    if mesh.size > 1:
        case.placed(variable.value(), array, ShardingSpec(mesh, ["x", "y"]))


def check_tracked_assignments_are_ordered(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    for spec in (None, ShardingSpec(mesh, ["x"])):
        array = case.random((3, 2))
        variable = rt.variable(array, spec)

        def step(delta: Any, variable: Any = variable) -> Any:
            tracked = TrackedVariable(variable)
            first = tracked.assign_add(delta)
            tracked.assign_add(first, read_value=False)
            case.expect(len(tracked.previous_assigns()) == 2 and tracked.previous_assigns()[0] is first)
            return first, tracked.control_after_assigns(delta), tracked.value()

        delta = rt.tensor(array) if spec is None else rt.shard(array, spec)
        for run in case.modes(step):
            variable.assign(array)
            case.equal(run(delta), [2 * array, array, 4 * array])
            case.equal(run(delta), [5 * array, array, 10 * array], "a second call")
            case.equal(variable, 10 * array)
    case.equal(TrackedVariable(variable).control_after_assigns(), np.float32(0))


def check_a_stacked_variable_inside_manual(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    n, rows = mesh.axes["x"], ShardingSpec(mesh, ["x"])
    array, inputs = case.random((n, 3)), case.random((n, 3))
    outer = TrackedVariable(rt.variable(array))
    stacked = StackedVariable(outer, "x", mesh)
    counts = StackedVariable(rt.variable(np.zeros(n, np.int32), rows))
    case.expect(stacked.shape == (n, 3) and stacked.spec == rows)

    def fn(passed: Any, x: Any) -> Any:
        case.expect(tuple(passed.value().shape) == (3,))
        passed.assign_add(x[0])
        counts.assign_add(rt.axis_index("x"), read_value=False)
        return x * passed.assign_sub(1)

    function = rt.manual(fn, rows, rows)
    for run in case.modes(lambda x: function(stacked, x)):
        array = array + inputs - 1
        case.equal(run(rt.shard(inputs, rows)), inputs * array)
        case.placed(outer.value(), array, rows)
    case.equal(counts.inner, np.arange(n, dtype=np.int32) * len(case.modes(fn)))
    case.expect(len(outer.previous_assigns()) == len(case.modes(fn)))


def check_a_stacked_variable_outside_manual(case: Case) -> None:
    rt, count = case.rt, len(case.rt.devices)
    array = case.random((count, 2, 3))
    variable = rt.variable(array)
    stacked = TrackedVariable(StackedVariable(variable))
    case.expect(stacked.value().shape == (2, 3) and variable.spec.parts(0) == count)
    case.equal(stacked.value().local(), [array[device.id] for device in rt.local_devices])
    doubled = stacked.assign_add(stacked.value())
    case.equal(doubled.local(), [2 * array[device.id] for device in rt.local_devices])
    stacked.assign(np.full((2, 3), rt.rank))
    case.equal(variable, np.stack([np.full((2, 3), device.rank, np.float32) for device in rt.devices]))
    case.expect(len(stacked.previous_assigns()) == 2)
    with case.raises(ShardingError, "stacked already"):
        StackedVariable(stacked)
    with case.raises(ShardingError, r"shape \(2, 3\)"):
        stacked.assign(array)
    with case.raises(ShardingError, f"needs device {count}"):
        StackedVariable(rt.variable(np.zeros(count + 1, np.float32)))


def check_a_stacked_variable_stays_split_along_automatic_axes(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    spec, rows = ShardingSpec(mesh, ["x", None, "y"]), ShardingSpec(mesh, ["x"])
    array, inputs = case.random((mesh.axes["x"], 3, 4)), case.random((mesh.axes["x"], 3))
    stacked = StackedVariable(rt.variable(array, spec))

    def fn(x: Any) -> Any:
        return x @ stacked.assign_add(stacked.value())

    case.equal(rt.manual(fn, rows, rows, axes="x")(inputs), np.einsum("si,sij->sj", inputs, 2 * array))
    case.placed(stacked.inner.value(), 2 * array, spec)
    with case.raises(ShardingError, "not stacked does not work inside"):
        rt.manual(lambda x: stacked.inner.assign(x), rows, rows)(inputs)
