"""Collectives in the places that only TensorFlow has. Every rank of a job runs these."""

import os

import keras
import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

import distcore as dc
from distcore.errors import MismatchError, UnsupportedError

ALGORITHMS = ("auto", "native")


def check_ranks_may_retrace_at_different_times(case):
    rt = case.rt
    for algorithm in ALGORITHMS:

        def both(x, algorithm=algorithm):
            return rt.all_reduce(x, algorithm=algorithm), rt.all_reduce(-x, algorithm=algorithm)

        run = tf.function(both)
        for step in range(3):
            if step == rt.rank:
                run = tf.function(both)
            inputs = case.per_rank([5])
            total = inputs.sum(0)
            case.equal(run(case.mine(inputs)), (total, -total), algorithm)


def check_sizes_known_only_at_run_time(case):
    rt = case.rt
    for algorithm in ALGORITHMS:

        @tf.function(input_signature=[tf.TensorSpec([None, 2]), tf.TensorSpec([None])])
        def run(x, ragged, algorithm=algorithm):
            return (
                rt.all_reduce(x, algorithm=algorithm),
                rt.broadcast(x, 1, algorithm=algorithm),
                rt.reduce_scatter(x, algorithm=algorithm),
                rt.all_gather(ragged, algorithm=algorithm),
            )

        for rows in (5, 1, 0):
            inputs = case.per_rank([rows, 2])
            pieces = [case.random([rank * rows]) for rank in range(rt.world_size)]
            part = -(-rows // rt.world_size)
            total = inputs.sum(0)
            expected = total, inputs[1], total[rt.rank * part :][:part], np.concatenate(pieces)
            case.equal(run(case.mine(inputs), case.mine(pieces)), expected, f"{algorithm}, {rows} rows")


def check_sizes_known_only_at_run_time_are_compared(case):
    rt = case.rt
    for algorithm in ALGORITHMS:
        run = tf.function(
            lambda x, algorithm=algorithm: rt.all_reduce(x, algorithm=algorithm),
            [tf.TensorSpec([None, None])],
        )
        with case.raises(MismatchError, r"float32\[3, 2\].*tracing.py.*float32\[2, 3\]"):
            run(tf.ones((2, 3) if rt.rank else (3, 2)))
        case.equal(run(tf.ones((1, 1))), np.float32([[rt.world_size]]))


def check_order_in_loops_branches_and_nested_functions(case):
    rt = case.rt
    size = rt.world_size
    for algorithm in ALGORITHMS:
        total = tf.function(lambda x, algorithm=algorithm: rt.all_reduce(x, algorithm=algorithm))

        @tf.function
        def run(x, steps, total=total, algorithm=algorithm):
            sums = tf.TensorArray(tf.float32, steps)
            for step in tf.range(steps):
                if step % 2 == 0:
                    rt.barrier(algorithm=algorithm)
                sums = sums.write(step, total(x + tf.cast(step, tf.float32)))
            return sums.stack(), rt.all_reduce(-x, algorithm=algorithm)

        sums = np.arange(6, dtype=np.float32) * size + size
        case.equal(run(tf.constant(1.0), tf.constant(6)), (sums, np.float32(-size)), algorithm)


def check_unused_results_are_still_computed(case):
    rt = case.rt
    for algorithm in ALGORITHMS:

        def contribute(x, algorithm=algorithm):
            rt.barrier(algorithm=algorithm)
            total = rt.all_reduce(x, algorithm=algorithm)
            return total if rt.rank == 0 else None

        result = (contribute if rt.rank == 0 else tf.function(contribute))(tf.constant(2.0))
        case.equal(result, np.float32(2 * rt.world_size) if rt.rank == 0 else None, algorithm)


def check_variables_and_sparse_slices(case):
    rt = case.rt
    inputs = case.per_rank([3])
    variables = [tf.Variable(inputs[0]), keras.Variable(inputs[0])]
    for run in case.modes(lambda: rt.all_reduce(variables, inplace=True) and None):
        for variable in variables:
            variable.assign(inputs[rt.rank])
        run()
        case.equal(variables, [inputs.sum(0)] * 2)
    slices = tf.IndexedSlices(tf.ones((2, 1)), tf.constant([rt.rank, rt.rank]), tf.constant([4, 1]))
    case.equal(rt.all_reduce(slices), np.float32(2) * (np.arange(4) < rt.world_size)[:, None])


def check_permute(case):
    rt = case.rt
    size = rt.world_size
    group = rt.backend.engine((tuple(range(size)),), 0)
    inputs = case.per_rank([3])
    ring = [(rank, (rank + 1) % size) for rank in range(size)]
    case.collective(lambda x: group.permute(x, ring), case.mine(inputs), inputs[rt.rank - 1])
    case.collective(lambda x: group.permute(x, [(0, 1)]), case.mine(inputs), inputs[0] * (rt.rank == 1))


def check_a_tensor_that_the_engine_subdivides(case):
    rt = case.rt
    pattern = np.arange(3_500_003, dtype=np.float32) % 1009
    total = rt.all_reduce(tf.constant(pattern * (rt.rank + 1)), algorithm="native")
    case.expect(np.array_equal(total, pattern * sum(range(rt.world_size + 1))))


def check_many_calls_leave_no_threads_behind(case):
    def threads():
        return len(os.listdir("/proc/self/task"))

    case.rt.barrier(algorithm="native")
    before = threads()
    for _ in range(100):
        case.rt.barrier(algorithm="native")
    case.expect(threads() < before + 50)


def check_arrays_and_tensors_share_no_memory(case):
    array = np.zeros(1024, np.float32)
    tensor = case.rt.tensor(array)
    array += 1
    case.rt.to_numpy(tensor)[...] = 2
    case.equal(tensor, np.zeros(1024, np.float32))


def check_xla_is_refused(case):
    with case.raises(UnsupportedError, "jit_compile"):
        tf.function(lambda x: case.rt.all_reduce(x), jit_compile=True)(tf.ones(2))


def check_a_second_runtime_shares_the_server_and_restores_the_tape(case):
    original = tf.GradientTape.gradient
    with dc.init("tensorflow", timeout=120) as rt:
        rt.distribute(tf.Variable(1.0))
        case.expect(tf.GradientTape.gradient is not original)
        case.equal(rt.all_reduce(tf.constant(1), algorithm="native"), np.int32(rt.world_size))
    case.expect(tf.GradientTape.gradient is original)


def check_dtensors_are_refused(case):
    rt = case.rt
    local = [tf.DeviceSpec.from_string(f"/job:worker/replica:0/task:{rt.rank}/device:CPU:0")]
    mesh = dtensor.Mesh(["x"], np.arange(rt.world_size), [rt.rank], local)
    tensor = dtensor.pack([tf.ones(2)], dtensor.Layout(["x"], mesh))
    for value in (tensor, dtensor.DVariable(tensor)):
        with case.raises(ValueError, "global tensor"):
            rt.all_reduce(value)
