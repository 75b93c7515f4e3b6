"""The ops that GPUs get, run on four CPUs and held against what TensorFlow refuses or gets wrong on GPUs."""

import contextlib
import functools
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

import distcore as dc
from distcore_tensorflow import cluster
from distcore_tensorflow.devices import TensorFlowDevices
from distcore_tensorflow.transport import ring

DTYPES = "bfloat16", "int32", "int8", "float32"


@contextlib.contextmanager
def built_ops(case):
    """Yield a set that gains the name and the hint of each collective op, once it is known to be allowed."""
    seen = set()

    def noting(name):
        @functools.wraps(op := getattr(tf.raw_ops, name))
        def noted(**options):
            seen.add((name, hint := options["communication_hint"]))
            if hint == "nccl":
                case.expect(name == "CollectiveReduceV2", f"{name} on NCCL")
                case.expect(options["input"].dtype not in (tf.bfloat16, tf.int32), str(options["input"]))
            return op(**options)

        return noted

    names = "CollectiveReduceV2", "CollectiveAllToAllV2"
    with mock.patch.multiple(tf.raw_ops, **{name: noting(name) for name in names}):
        yield seen


def cpus_for_gpus():
    device = tf.device
    return mock.patch.object(tf, "device", lambda name: device(name and name.replace("GPU", "CPU")))


def whole_numbers(case, *shape):
    return case.rng.integers(-9, 9, shape).astype(np.float32)


def check_every_collective_on_a_mesh_of_gpus_is_an_all_reduce_on_nccl(case):
    rt, mesh = case.rt, case.rt.mesh(x=-1).zigzag("x")
    array, rows = whole_numbers(case, 16, 2), dc.ShardingSpec(mesh, ["x"])
    parts = array.reshape(4, 4, 2)

    def collectives(x):
        results = [rt.all_reduce(tf.cast(x, dtype)) for dtype in DTYPES]
        results += [rt.reduce_scatter(tf.cast(x, tf.int32)), rt.all_gather(x), rt.all_to_all(x)]
        return [tf.cast(each, tf.float32) for each in (*results, rt.permute(x, [(0, 1), (1, 2)]))]

    expected = [*[np.tile(parts.sum(0), (4, 1))] * len(DTYPES), parts.sum(0), np.tile(array, (4, 1))]
    expected += [parts.swapaxes(0, 1).reshape(16, 2), np.pad(array[:8], [(4, 4), (0, 0)])]
    with mock.patch.object(ring, "is_gpu", return_value=True), built_ops(case) as seen:
        manual = rt.manual(collectives, rows, rows)
        for run in (manual, tf.function(manual, autograph=False)):
            case.equal(run(rt.shard(array, rows)), expected)
    case.expect(seen == {("CollectiveReduceV2", "nccl")}, str(seen))


def check_a_gradient_on_a_mesh_of_gpus_has_its_collectives_in_one_order(case):
    rt, mesh = case.rt, case.rt.mesh(x=-1)
    array, rows = whole_numbers(case, 4, 2), dc.ShardingSpec(mesh, ["x"])
    tensor, built, reduce = rt.shard(array, rows), [], tf.raw_ops.CollectiveReduceV2

    @functools.wraps(reduce)
    def noted(**options):
        built.append((result := reduce(**options)).op)
        return result

    with (
        mock.patch.object(ring, "is_gpu", return_value=True),
        mock.patch.object(tf.raw_ops, "CollectiveReduceV2", noted),
    ):
        with tf.GradientTape() as tape:
            tape.watch(tensor)
            result = rt.manual(lambda x: rt.all_reduce(2 * x) + rt.all_reduce(x * x), rows, rows)(tensor)
        case.equal(tape.gradient(result, tensor, tensor), array.sum(0) * (2 + 2 * array))
    by_graph = [[op for op in built if op.graph is graph] for graph in {op.graph for op in built}]
    case.expect(len(by_graph) > 1 and all(len(ops) == 2 for ops in by_graph), str(by_graph))
    case.expect(all(first in second.control_inputs for first, second in by_graph))


def check_processes_with_gpus_reduce_every_dtype_and_exchange_rows_on_the_host(case):
    rt, inputs = case.rt, whole_numbers(case, 4, 4, 2)

    @tf.function(autograph=False)
    def collectives(x):
        results = [rt.all_reduce(tf.cast(x, dtype), algorithm="native") for dtype in DTYPES]
        results += [rt.reduce_scatter(x, algorithm="native"), rt.all_to_all(x, algorithm="native")]
        return [tf.cast(each, tf.float32) for each in results]

    # A traced tensor then counts as a GPU's.
    with mock.patch.object(rt._ops, "_only_cpus", False), cpus_for_gpus(), built_ops(case) as seen:
        found = collectives(case.mine(inputs))
    total = inputs.sum(0)
    case.equal(found, [*[total] * len(DTYPES), total[rt.rank][None], inputs[:, rt.rank]])
    wanted = {
        ("CollectiveReduceV2", "nccl"),
        ("CollectiveReduceV2", "ring"),
        ("CollectiveAllToAllV2", "ring"),
    }
    case.expect(seen == wanted, str(seen))


def check_the_gpus_of_one_process_reduce_every_dtype(case):
    devices = TensorFlowDevices("gpu", 2, case.rt.rank)
    for dtype in (tf.bfloat16, tf.int32):
        with cpus_for_gpus(), built_ops(case) as seen:
            function = tf.function(
                lambda x: devices.all_reduce([x, x], ["GPU:0"] * 2, "sum"), autograph=False
            )
            results = function.get_concrete_function(tf.TensorSpec([2], dtype)).outputs
        case.expect(seen == {("CollectiveReduceV2", "nccl")} and {r.dtype for r in results} == {dtype})


def check_dtensor_is_told_to_use_nccl_unless_a_gpu_is_cut_up(case):
    job = mock.Mock(devices_per_process=1, own_gpus=range)
    for parts, uses_nccl in ((None, True), ([tf.config.LogicalDeviceConfiguration(1)] * 2, False)):
        unstarted = context.Context()
        with (
            mock.patch.object(context, "context", return_value=unstarted),
            mock.patch.object(tf.config, "get_visible_devices", return_value=["a GPU"]),
            mock.patch.object(tf.config, "get_logical_device_configuration", return_value=parts),
        ):
            cluster._choose_devices(job)
            case.expect((ring.hint(True) == "nccl") == uses_nccl)
        case.expect(unstarted.config.experimental.collective_nccl == uses_nccl)
