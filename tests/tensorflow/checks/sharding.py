"""Sharded tensors in the places that only TensorFlow has. Every rank of a job runs these."""

import keras
import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor
from tensorflow.python.eager import context

import distcore as dc
from distcore.errors import ArgumentError, ShardingError, UnsupportedError


def rows_and_array(case):
    mesh = case.rt.mesh(x=-1)
    return dc.ShardingSpec(mesh, ["x"]), case.random((2 * mesh.size, mesh.size))


def check_dtensors_made_without_distcore(case):
    rt, count = case.rt, len(case.rt.devices)
    mine = [device.id for device in rt.local_devices]
    names = [f"/job:{dtensor.job_name()}/replica:0/task:{rt.rank}/device:CPU:{i}" for i in range(len(mine))]
    native = dtensor.Mesh(["theirs"], np.arange(count), mine, names)
    layout, array = dtensor.Layout(["theirs", dtensor.UNSHARDED], native), case.random((count, count))
    tensor = dtensor.pack([tf.constant(array[i : i + 1]) for i in mine], layout)
    mesh = dc.Mesh({"theirs": count})
    rows, columns = dc.ShardingSpec(mesh, ["theirs"]), dc.ShardingSpec(mesh, [None, "theirs"])
    case.expect(rt.spec_of(tensor) == rt.from_native(layout) == rows and rt.from_native(native) == mesh)
    case.placed(rt.reshard(tensor, columns), array, columns)
    case.placed(tensor + rt.shard(array, rows), 2 * array, rows)
    variable = dtensor.DVariable(tensor)
    case.placed(rt.wrap(variable).assign_add(array), 2 * array, rows)
    case.equal(rt.wrap(variable), 2 * array)


def check_rows_become_columns_by_one_all_to_all(case):
    rt, (rows, array) = case.rt, rows_and_array(case)
    columns, tensor = dc.ShardingSpec(rows.mesh, [None, "x"]), rt.shard(array, rows)
    for move in (lambda x: rt.reshard(x, columns), lambda x: rt.reshard(x + 0, columns, source=rows)):
        known = set(context.context().list_function_names())
        run = tf.function(move, autograph=False)
        case.placed(run(tensor), array, columns)
        # DTensor registers what it has compiled as a function, for as long as `run` lives.
        new = [name for name in context.context().list_function_names() - known if name.startswith("_func")]
        ops = [node.op for name in new for node in context.get_function_def(name).node_def]
        case.expect([op for op in ops if op.startswith("Collective")] == ["CollectiveAllToAllV2"], str(ops))


def check_a_read_follows_an_assignment(case):
    rt, (rows, array) = case.rt, rows_and_array(case)
    variable = rt.variable(array, rows)

    @tf.function(autograph=False)
    def step(given):
        tracked = dc.TrackedVariable(given)
        before = tracked.value()
        tracked.assign_add(before, use_locking=True, name="doubling", read_value=False)
        (write,) = tracked.previous_assigns()
        token = tracked.control_after_assigns(before)
        case.expect(write.name == "doubling" and write in token.op.control_inputs)
        return token, tracked.value()

    case.equal([step(variable), step(variable)], [(array, 2 * array), (2 * array, 4 * array)])


def check_a_tape_reaches_variables(case):
    rt, (rows, array) = case.rt, rows_and_array(case)
    uneven, scales = array[1:], case.random((rows.mesh.size, rows.mesh.size))
    variable, stacked = rt.variable(uneven, rows), dc.StackedVariable(rt.variable(scales, rows))
    scale = rt.manual(lambda x: x * stacked.value(), rows, rows)

    def gradients():
        with tf.GradientTape() as tape:
            loss = rt.mean(scale(variable.value())) * uneven.size
        return tape.gradient(loss, [variable.raw_var, stacked.raw_var])

    counts = np.pad(np.ones_like(uneven), [(0, 1), (0, 0)])
    sums = np.pad(uneven, [(0, 1), (0, 0)]).reshape(-1, 2, rows.mesh.size).sum(1)
    for run in case.modes(gradients):
        case.close(run(), [counts * scales.repeat(2, 0), sums], atol=1e-5)


def check_an_eager_tape_goes_through_a_traced_function(case):
    rt, (rows, array) = case.rt, rows_and_array(case)
    scale = rt.manual(lambda x: x * tf.cast(rt.axis_index("x"), tf.float32), rows, rows)
    loss = tf.function(lambda x: rt.mean(scale(x)) * array.size, autograph=False)
    expected = np.broadcast_to(np.arange(len(array))[:, None] // 2, array.shape)
    case.close(rt.value_and_grad(loss)(rt.shard(array, rows))[1], expected, atol=1e-5)


def check_gradients_keep_the_type_and_layout_of_their_source(case):
    rt, (rows, array) = case.rt, rows_and_array(case)
    square = rt.manual(lambda x, y: x * x * y, (rows, dc.ShardingSpec(rows.mesh, [])), rows)
    loss = rt.value_and_grad(lambda sources: rt.mean(square(*sources)) * array[1:].size)
    of_tiled, of_plain = loss([rt.shard(array[1:], rows), tf.constant(3.0)])[1]
    case.expect(isinstance(of_tiled, dc.Tiled) and of_tiled.spec == rows and not dtensor.is_dtensor(of_plain))
    case.close([of_tiled, of_plain], [6 * array[1:], np.square(array[1:]).sum()])


def check_a_keras_variable_is_sharded_in_place(case):
    rt, (rows, array) = case.rt, rows_and_array(case)
    variable = keras.Variable(array)
    case.expect(rt.mesh_split(variable, rows.mesh, ["x", -1], use_sharding_op=False) is variable)
    case.placed(rt.wrap(variable).assign_sub(1), array - 1, rows)
    case.placed(variable.value.read_value(), array - 1, rows)


def check_manual_takes_any_op(case):
    rt, (rows, array) = case.rt, rows_and_array(case)

    def unusual(x):
        y = tf.where(tf.reduce_sum(x) > 0, x, -x)[None][0]
        return tf.math.cumprod(tf.sort(y, 0), 0) + tf.linalg.trace(y @ tf.transpose(y))

    expected = np.concatenate([unusual(tf.constant(block)) for block in np.split(array, rows.mesh.size)])
    for run in case.modes(rt.manual(unusual, rows, rows)):
        case.equal(run(rt.shard(array, rows)), expected)


def check_a_traced_function_knows_its_sharded_tensors(case):
    rt, (rows, array) = case.rt, rows_and_array(case)
    tensor, inputs = rt.shard(array, rows), case.per_rank(array.shape)
    mean = tf.function(lambda x: rt.mean(2 * x), autograph=False)
    case.close([mean(tensor), mean(case.mine(inputs))], [2 * array.mean(), 2 * inputs.mean()], atol=1e-6)
    case.close(mean(tensor), 2 * array.mean(), atol=1e-6)
    with case.raises(ArgumentError, "global tensor"):
        tf.function(lambda x: rt.all_reduce(2 * x))(tensor)
    if rt.world_size > 1:
        with case.raises(UnsupportedError, "cannot also run collectives between processes"):
            tf.function(lambda x: (x, rt.all_reduce(tf.ones(2))))(tensor)


def check_manual_refuses_to_lose_a_gradient(case):
    rt, (rows, array) = case.rt, rows_and_array(case)
    tensor, variable, constant = rt.shard(array, rows), tf.Variable(1.0), tf.constant(2.0)
    with case.raises(ShardingError, "closes over a variable"):
        rt.manual(lambda x: x * variable, rows, rows)(tensor)
    with tf.GradientTape() as tape:
        tape.watch([tensor, constant])
        with case.raises(ShardingError, "a tape is watching"):
            rt.manual(lambda x: x * constant, rows, rows)(tensor)
        noisy = rt.manual(lambda x: tf.nn.dropout(x, 0.5), rows, rows)(tensor)
    with case.raises(UnsupportedError, "stateless"):
        tape.gradient(noisy, tensor, tensor)


def check_a_reduced_tensor_can_be_freed_by_dtensor(case):
    """DTensor holds the GIL while it waits for the thread that drops the variable's first value."""
    rt = case.rt
    spec = dc.ShardingSpec(rt.mesh(data=-1), ("data", None))
    variable = rt.variable(rt.from_local_shards([rt.all_reduce(tf.ones((64, 64)))], spec), spec)

    @tf.function
    def double():
        variable.assign(variable.value() * 2)
        return rt.mean(variable.value())

    case.equal([rt.gather(double()) for _ in range(2)], [np.float32(rt.world_size * k) for k in (2, 4)])
