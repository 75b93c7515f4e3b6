"""What is particular to JAX in sharded tensors and variables. Every rank of a job runs these."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.sharding import GSPMDSharding
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import distcore as dc
from distcore.errors import ArgumentError, ShardingError
from distcore_jax.collectives import AxisEngine, without_gloo_greeting


def line(case):
    """Return a square array, and the specs that split its rows and its columns over all devices."""
    mesh = case.rt.mesh(x=-1)
    array = case.random((2 * mesh.size, 2 * mesh.size))
    return array, dc.ShardingSpec(mesh, ["x"]), dc.ShardingSpec(mesh, [None, "x"])


def backwards(spec):
    return dc.ShardingSpec(dc.Mesh(spec.mesh.axes, spec.mesh.device_ids[::-1]), spec.dims)


def native(array, sharding):
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def check_arrays_made_without_distcore(case):
    rt, (array, rows, columns) = case.rt, line(case)
    devices = jax.devices()[::-1]
    for kind in (AxisType.Auto, AxisType.Explicit):
        sharding = NamedSharding(jax.sharding.Mesh(devices, ("x",), (kind,)), P("x"))
        tensor = native(array, sharding)
        case.expect(rt.spec_of(tensor) == rt.from_native(sharding) == backwards(rows), str(kind))
        case.placed(rt.reshard(tensor, columns), array, columns, str(kind))
        turned = backwards(columns)
        case.placed(jax.jit(lambda x, to=turned: rt.reshard(x, to))(tensor), array, turned, str(kind))
        total = rt.value_and_grad(lambda x, to=turned: rt.reshard(x, to).sum())
        for loss, gradient in (total(tensor), jax.jit(total)(tensor)):
            case.equal([loss, gradient], [array.sum(), np.ones_like(array)], str(kind))
            case.expect(gradient.sharding.is_equivalent_to(sharding, 2), str(kind))
    tensor = native(array, GSPMDSharding(devices, sharding._to_xla_hlo_sharding(2)))
    case.placed(tensor, array, backwards(rows), "GSPMD")
    case.placed(rt.reshard(tensor, columns), array, columns, "GSPMD")
    with case.raises(ArgumentError, "not a P"):
        rt.from_native(P("x"))


def check_a_pending_sum_is_completed(case):
    rt, (array, _, columns) = case.rt, line(case)
    mesh = jax.sharding.Mesh(jax.devices(), ("x",), (AxisType.Explicit,))
    left, right = (native(array, NamedSharding(mesh, spec)) for spec in (P(None, "x"), P("x")))
    with jax.set_mesh(mesh):
        product = jax.jit(lambda a, b: jnp.dot(a, b, out_sharding=P(unreduced={"x"})))(left, right)
        inside = rt.reshard(left, dc.ShardingSpec(columns.mesh, ["x"]))
    case.equal(inside, array)
    case.placed(rt.reshard(product, columns), array @ array, columns)
    with case.raises(ShardingError, "unreduced"):
        rt.from_native(product.sharding)


def check_meshes_that_jax_cannot_tell_apart(case):
    rt, (array, rows, _) = case.rt, line(case)
    for mesh in (rows.mesh, rows.mesh.host_mesh(), dc.Mesh(rows.mesh.axes, name="twin"), dc.Mesh({"x": 1})):
        spec = dc.ShardingSpec(mesh, ["x"])
        case.expect(rt.spec_of(rt.shard(array, spec)) == spec, repr(mesh))


def check_rows_become_columns_by_all_to_all(case):
    rt, (array, rows, columns) = case.rt, line(case)
    for value, source in ((array, None), (array, rows), (array[1:, 1:], None)):
        move = jax.jit(lambda x, source=source: rt.reshard(x, columns, source=source))
        program = move.lower(rt.shard(value, rows)).compile().as_text()
        case.expect("all-to-all" in program and "all-gather" not in program, f"{value.shape} from {source}")


def check_another_order_of_devices_is_eager_only(case):
    rt, (array, rows, columns) = case.rt, line(case)
    tensor, target = rt.shard(array[1:], rows), backwards(columns)
    square = rt.manual(jnp.square, target, target)
    gradient = jax.grad(lambda x: rt.mean(square(x)) * array[1:].size)(tensor)
    case.expect(isinstance(gradient, dc.Tiled) and gradient.spec == rows)
    case.close(gradient, 2 * array[1:])
    with case.raises(ShardingError, "another order"):
        jax.jit(square)(tensor)


def check_forward_mode_and_vmap(case):
    rt, (array, rows, columns) = case.rt, line(case)
    spread = rt.manual(lambda x: x * rt.broadcast(x, 0, axis="x"), columns, columns)
    tensor, first = rt.shard(array, rows), np.tile(array[:, :2], rows.mesh.size)

    def function(x):
        return spread(rt.reshard(x, columns, source=rows))

    for run in (lambda f: f, jax.jit):
        case.equal(run(lambda x: jax.jvp(function, [x], [x]))(tensor), [array * first, 2 * array * first])
    both = jnp.stack([tensor, 2 * tensor])
    case.equal(jax.vmap(function)(both), np.stack([array * first, 4 * array * first]))
    plain = jax.grad(lambda x: jnp.sum(x * jnp.tile(x[..., :2], rows.mesh.size)))(
        np.stack([array, 2 * array])
    )
    case.equal(jax.jit(jax.grad(lambda x: jax.vmap(function)(x).sum()))(both), plain)


def check_a_reduce_scatter_within_groups_can_be_mapped(case):
    """`auto` has one in its all-reduce across hosts."""
    array, rows, _ = line(case)
    groups = np.arange(rows.mesh.size).reshape(2, -1).T.tolist()
    engine, tensor = AxisEngine("x", groups), case.rt.shard(array, rows)
    options = {"mesh": tensor.sharding.mesh, "in_specs": P("x"), "out_specs": P("x"), "check_vma": False}
    scatter = jax.shard_map(lambda x: engine.reduce_scatter(x, "sum")[None], **options)
    total = sum(np.split(array, 2))
    expected = np.concatenate([total[::2], total[1::2]])
    with without_gloo_greeting():  # The groups are this check's own, so gloo has not met them.
        result = jax.jit(lambda x: jax.vmap(scatter)(x[None])[0])(tensor).block_until_ready()
    case.equal(result, expected)


def check_narrow_and_empty_tensors_inside_manual(case):
    rt, (array, rows, _) = case.rt, line(case)
    mesh = dc.Mesh({"x": rows.mesh.size, "y": 1}) if rows.mesh.size % 2 else rt.mesh(x=-1, y=2)
    spec, whole = dc.ShardingSpec(mesh, ["x"]), dc.ShardingSpec(mesh, [])
    for axes in (None, "x"):
        total = rt.manual(lambda *xs: rt.all_reduce(xs, axis="x"), spec, whole, axes=axes)
        values = [array.astype(jnp.bfloat16), array[:, :0]]
        expected = [sum(np.split(value, mesh.shape[0])).astype(value.dtype) for value in values]
        case.equal(total(*values), expected, f"manual over {axes}")
        scale = rt.manual(jnp.multiply, (spec, whole), spec, axes=axes)
        gradient = jax.grad(lambda w, f=scale, x=values[0]: f(x, w).sum())(jnp.ones((), jnp.bfloat16))
        case.close(gradient, array.sum(), f"manual over {axes}")


def check_gradients_have_the_layout_of_their_inputs(case):
    rt, (array, rows, columns) = case.rt, line(case)
    batch = rt.shard_batch(array)
    by_data = dc.ShardingSpec(rt.mesh(data=-1), [None, "data"])
    for spec in (columns, by_data):
        params = {"even": rt.shard(array, spec), "uneven": rt.shard(array[:, 1:], spec)}
        params["unused"] = params["even"]
        losses = {
            "even": lambda p, x: rt.mean(x @ p["even"]),
            "uneven": lambda p, x: rt.mean(x @ rt.untile(p["uneven"])),
        }
        for name, loss in losses.items():
            expected = np.broadcast_to(array.mean(0)[:, None], params[name].shape) / params[name].shape[1]
            for run in (rt.value_and_grad(loss), jax.jit(rt.value_and_grad(loss))):
                gradients = run(params, batch)[1]
                case.close(gradients[name], expected, name, atol=1e-6)
                case.expect(jax.tree.structure(gradients) == jax.tree.structure(params))
                for leaf in jax.tree.leaves(gradients):
                    case.expect(leaf.sharding.is_equivalent_to(rt.to_native(spec), 2), str(leaf.sharding))
    other = rt.shard(array, backwards(rows))
    for run in (rt.value_and_grad(rt.mean), jax.jit(rt.value_and_grad(rt.mean))):
        case.placed(run(other)[1] > 0, np.ones(array.shape, bool), backwards(rows))


def check_gradients_reach_a_variable(case):
    rt, (array, rows, _) = case.rt, line(case)
    weights, inputs = array[: rows.mesh.size], rt.shard(array[-rows.mesh.size :], rows)

    def stage(variable, x):
        stacked = dc.StackedVariable(variable)
        return rt.manual(lambda x: x * stacked.value() ** 2, rows, rows)(x).sum()

    def loss(value, x):
        return stage(rt.variable(value, rows), x)

    expected = 2 * weights * array[-rows.mesh.size :]
    param = nnx.Param(rt.shard(weights, rows))
    case.equal(nnx.grad(lambda p: stage(rt.wrap(p), inputs))(param).get_value(), expected, "NNX")
    for run in (jax.grad(loss), jax.jit(jax.grad(loss))):
        case.equal(run(rt.shard(weights, rows), inputs), expected, "a reference")
    uneven = rt.variable(array[1:], rows)
    case.equal(jax.grad(lambda w: jnp.sum(w * w))(uneven), 2 * array[1:], "a wrapper")
    case.equal(jax.grad(lambda w: jnp.sum(rt.untile(w) ** 2))(uneven.value()), 2 * array[1:], "its value")


def check_compiled_code_takes_arrays_that_are_not_arguments(case):
    rt, (array, rows, columns) = case.rt, line(case)
    tensor, add = rt.shard(array, rows), rt.manual(jnp.add, columns, columns)
    compiled = jax.jit(lambda: add(array, tensor))
    case.equal([compiled(), compiled(), tensor], [2 * array, 2 * array, array])


def check_nnx_variables(case):
    rt, (array, rows, columns) = case.rt, line(case)
    for ref, jit in ((False, nnx.jit), (True, jax.jit)):
        param = nnx.Param(rt.shard(array, rows), ref=ref)
        variable = rt.wrap(param)
        before = variable.value()
        case.expect(variable.spec == rows == rt.spec_of(param))
        variable.assign_add(array)
        jit(lambda p: rt.wrap(p).assign_sub(1))(param)
        case.equal([before, variable], [array, 2 * array - 1])
        variable.reshard(columns)
        case.expect(variable.raw_var is param)
        case.placed(param[...], 2 * array - 1, columns)


def check_wide_variables_need_no_x64(case):
    rt, (array, rows, _) = case.rt, line(case)
    wide = 2**60 + array[1:].astype(np.int64)
    for spec in (None, rows):
        case.equal(rt.variable(wide, spec).assign_add(1), wide + 1)


def check_later_work_waits_for_assignments(case):
    rt, (array, rows, _) = case.rt, line(case)
    tracked = dc.TrackedVariable(rt.variable(array, rows))
    jax.jit(lambda: tracked.assign_sub(1))()  # Its result belongs to a trace that has ended.

    def step(delta, other):
        tracked.assign_add(delta, read_value=False)
        return tracked.control_after_assigns(other)

    tensor = rt.shard(array, rows)
    program = jax.jit(step).lower(tensor, tensor).as_text()
    written = next(row.split()[0] for row in program.splitlines() if "stablehlo.add" in row)
    case.expect(
        any("optimization_barrier" in row and written in row for row in program.splitlines()), program
    )
    case.equal([jax.jit(step)(tensor, tensor), tracked], [array, 2 * array - 1])


def check_variables_in_jax_numpy(case):
    rt, (array, rows, _) = case.rt, line(case)
    tensor = rt.shard(array, rows)
    for variable in (rt.variable(array), rt.variable(array, rows)):
        case.equal([jnp.matmul(variable, variable), tensor @ variable], [array @ array] * 2)
    case.equal(jax.jit(lambda x: jnp.minimum(x, variable) + jnp.abs(variable))(tensor), array + abs(array))


def check_eager_gradients_by_host_values(case):
    rt, (array, rows, _) = case.rt, line(case)
    scaled = rt.manual(jnp.multiply, (rows, dc.ShardingSpec(rows.mesh, [])), rows)
    by_array, by_number = jax.grad(lambda x, s: rt.mean(scaled(x, s)), (0, 1))(array, 2.0)
    case.close([by_array, by_number], [np.full_like(array, 2 / array.size), array.mean()], atol=1e-6)


def check_a_variable_does_not_count_its_padding(case):
    _, rows, _ = line(case)
    variable = case.rt.variable(np.ones(rows.mesh.size + 1, np.float32), rows)
    case.expect(variable.size == rows.mesh.size + 1)
    case.close(variable.mean(), np.float32(1))
