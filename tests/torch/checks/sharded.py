"""Sharded tensors together with PyTorch's own DTensors, operations and autograd."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode

import distcore as dc
from distcore import activity
from distcore.errors import MismatchError
from distcore.tensors.dtypes import ITEM_SIZES
from distcore.testing.fixtures import grid, random_array, random_mesh, random_spec


def leaf(rt, array, spec):
    return rt.shard(array, spec).requires_grad_()


def check_native_operations_on_meshes_in_any_order(case):
    rt = case.rt
    line = rt.mesh(x=-1)
    backwards = dc.Mesh(grid(case).axes, line.device_ids[::-1])
    left, right = case.random((7, 8)), case.random((8, 3))
    for mesh in (line.zigzag("x"), backwards, random_mesh(case, shuffled=True)):
        first, last = mesh.axis_names[0], mesh.axis_names[-1]
        rows = rt.shard(left, dc.ShardingSpec(mesh, [first]))
        case.expect(isinstance(rows, DTensor) and rows.device_mesh.mesh_dim_names == mesh.axis_names)
        case.equal(rows.full_tensor(), left)
        columns = dc.ShardingSpec(mesh, [None, last])
        case.placed(rows.redistribute(*rt.to_native(columns)), left, columns)
        case.placed(distribute_tensor(torch.tensor(left), *rt.to_native(columns)), left, columns)
        product = rt.shard(left, columns) @ rt.shard(right, dc.ShardingSpec(mesh, [last]))
        case.equal([product, product.full_tensor()], [left @ right] * 2)


def check_a_dtensor_is_placed_as_pytorch_places_it(case):
    for _ in range(40):
        array = random_array(case)
        spec = random_spec(case, grid(case), array.ndim)
        if isinstance(tensor := case.rt.shard(array, spec), DTensor):
            theirs = distribute_tensor(torch.tensor(array), *case.rt.to_native(spec), src_data_rank=None)
            case.equal(tensor.to_local().flatten(), theirs.to_local().flatten(), f"{array.shape}, {spec}")


def check_every_dtype_is_resharded(case):
    rt, mesh = case.rt, grid(case)
    target = dc.ShardingSpec(mesh.zigzag("x"), [None, ("y", "x")])
    for dtype in ITEM_SIZES:
        array = case.random((5, 7), dtype)
        for dims in ([], ["x"]):
            case.placed(rt.reshard(rt.shard(array, dc.ShardingSpec(mesh, dims)), target), array, target)


def check_several_devices_per_process_are_refused(case):
    with (
        dc.init("torch", devices_per_process=2) as rt,
        case.raises(dc.ShardingError, "one device per process"),
    ):
        rt.shard(np.ones(4), dc.ShardingSpec(rt.mesh(x=-1), ["x"]))


def check_operations_keep_the_name_of_a_mesh(case):
    rt, plain = case.rt, grid(case)
    for mesh in (plain, dc.Mesh(plain.axes, name="other"), plain.host_mesh()):
        spec = dc.ShardingSpec(mesh, ["x"])
        case.expect(rt.spec_of(rt.shard(np.ones(12, np.float32), spec) * 2) == spec, repr(mesh))


def check_dtensors_made_without_distcore(case):
    rt = case.rt
    outer, inner = shape = grid(case).shape
    native = init_device_mesh("cpu", shape)
    mesh = dc.Mesh({"axis0": outer, "axis1": inner})
    case.expect(rt.from_native(native) == mesh)
    strided = (_StridedShard(0, split_factor=inner), Shard(0))
    case.expect(rt.from_native((native, (Partial(), Shard(1)))) == dc.ShardingSpec(mesh, [None, "axis1"]))
    if inner > 1:
        case.expect(rt.from_native((native, strided)) == dc.ShardingSpec(mesh, [("axis1", "axis0")]))
    columns = dc.ShardingSpec(mesh, [None, "axis0"])
    for rows, placements in [(5, (Shard(1), Shard(0))), (5, (Shard(0), Shard(0))), (2 * mesh.size, strided)]:
        array, weights = case.random((rows, 6)), case.random((rows, 6))
        tensor = distribute_tensor(torch.tensor(array), native, placements).requires_grad_()
        moved = rt.reshard(tensor, columns)
        case.placed(moved, array, columns, str(placements))
        (moved * distribute_tensor(torch.tensor(weights), native)).sum().backward()
        case.equal(tensor.grad.full_tensor(), weights, str(placements))
        _, gradient = rt.value_and_grad(lambda x: rt.mean(x) * x.numel())(tensor)
        case.expect(gradient.placements == placements)
        case.close(gradient.full_tensor(), np.ones_like(array))
        rt.wrap(tensor).assign_add(weights)
        case.equal(tensor.full_tensor(), array + weights, str(placements))
    terms = case.per_rank((3,))
    for op, expected in [("sum", terms.sum(0)), ("max", terms.max(0))]:
        case.equal(DTensor.from_local(case.mine(terms), native, [Partial(op)] * 2), expected, op)
    with case.raises(dc.ShardingError, "one placement for each axis"):
        rt.from_native((native, [Replicate()]))
    with case.raises(dc.ArgumentError, "takes a DeviceMesh"):
        rt.from_native(torch.ones(1))


def check_a_native_mesh_of_some_ranks(case):
    rt, array = case.rt, case.random((3, 4))
    native = DeviceMesh("cpu", [0, rt.world_size - 1], mesh_dim_names=("x",))
    tensor = distribute_tensor(torch.tensor(array), native, [Shard(0)])
    columns = dc.ShardingSpec(rt.from_native(native), [None, "x"])
    case.equal(tensor, array)
    case.placed(rt.reshard(tensor, columns), array, columns)


def check_a_native_mesh_out_of_order_is_refused(case):
    native = DeviceMesh("cpu", list(range(case.rt.world_size))[::-1])
    with case.raises(dc.ShardingError, "ambiguous.*rt.to_native"):
        case.rt.gather(DTensor.from_local(torch.ones(2), native, [Shard(0)]))


class Largest(TorchDispatchMode):
    """Finds the most memory behind any ordinary tensor that an operation returns."""

    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor runs it, and its operations on shards come back here.
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


def check_rows_to_columns_never_builds_the_whole_tensor(case):
    rt, mesh = case.rt, case.rt.mesh(x=-1)
    array = case.random((24, 36))
    rows, columns = dc.ShardingSpec(mesh, ["x"]), dc.ShardingSpec(mesh, [None, "x"])
    tensor = leaf(rt, array, rows)
    for layout in (rows, columns):  # A gradient may arrive in either.
        cotangent = rt.shard(array, layout)
        with Largest() as largest:
            moved = rt.reshard(tensor, columns)
            (gradient,) = torch.autograd.grad(moved, tensor, cotangent)
        case.expect(largest.bytes == array.nbytes // mesh.size, f"{largest.bytes} of {array.nbytes} bytes")
        case.placed(moved, array, columns)
        case.placed(gradient, array, rows)


def check_gradients_reach_variables(case):
    rt, mesh = case.rt, grid(case)
    array = case.random((5, 4))
    for dims in (["x", "y"], [("y", "x")]):
        variable = rt.variable(array, dc.ShardingSpec(mesh, dims))
        optimizer = torch.optim.SGD([variable.raw_var], lr=0.25)
        (variable * variable).sum().backward()
        optimizer.step()
        case.placed(variable.value(), array / 2, variable.spec, str(dims))


def check_gradients_reach_a_stacked_variable(case):
    rt, mesh = case.rt, grid(case)
    stages, rows = mesh.axes["x"], dc.ShardingSpec(mesh, ["x"])
    array, inputs = case.random((stages, 3, 4)), case.random((stages, 3))
    ring = [(i, (i + 1) % stages) for i in range(stages)]
    reference = torch.tensor(array, requires_grad=True)
    torch.einsum("si,sij->sj", torch.tensor(inputs).roll(1, 0), reference).square().sum().backward()
    for dims, axes in [(["x"], None), (["x", None, "y"], "x")]:
        stacked = dc.StackedVariable(rt.variable(array, dc.ShardingSpec(mesh, dims)))
        stage = rt.manual(lambda w, x: rt.permute(x, ring, axis="x") @ w.value(), rows, rows, axes=axes)
        stage(stacked, inputs).square().sum().backward()
        case.placed(stacked.raw_var.grad, reference.grad.numpy(), stacked.spec, str(dims))


def check_resharding_keeps_the_parameter_object(case):
    rt, mesh = case.rt, grid(case)
    array, columns = case.random((4, 6)), dc.ShardingSpec(mesh, [None, "x"])
    parameter = torch.nn.Parameter(rt.shard(array, dc.ShardingSpec(mesh, ["x"])))
    parameter.label = "kept"
    case.expect(rt.mesh_split(parameter, mesh, [-1, "x"], use_sharding_op=False) is parameter)
    case.expect(isinstance(parameter, torch.nn.Parameter) and parameter.label == "kept")
    case.expect(parameter.requires_grad and parameter.is_leaf)
    case.placed(parameter, array, columns)
    buffer = rt.mesh_split(torch.nn.Buffer(torch.tensor(array)), mesh, [-1, "x"], use_sharding_op=False)
    case.expect(isinstance(buffer, torch.nn.Buffer) and not buffer.requires_grad)
    case.placed(buffer, array, columns)
    with case.raises(dc.ArgumentError, "not a variable"):
        rt.wrap(parameter * 2)


def check_shards_are_differentiable(case):
    rt = case.rt
    array, spec = case.random((rt.world_size + 1, 2)), dc.ShardingSpec(grid(case), [("x", "y")])

    def loss(values):
        squares = [shard * shard for shard in rt.local_shards(values["sharded"])]
        return rt.untile(rt.from_local_shards(squares, spec)).sum() + rt.mean(rt.shard(values["plain"], spec))

    value, gradients = rt.value_and_grad(loss)(
        {"sharded": rt.shard(array, spec), "plain": torch.tensor(array)}
    )
    case.close(value, np.sum(array * array) + array.mean())
    case.placed(gradients["sharded"], 2 * array, spec)
    case.close(gradients["plain"], np.full_like(array, 1 / array.size))


def check_second_derivatives(case):
    rt, mesh = case.rt, grid(case)
    arrays = case.random((5, 4)) / 8, case.random((4,)) / 8
    rows, whole = dc.ShardingSpec(mesh, ["x"]), dc.ShardingSpec(mesh, [])

    def second(function, inputs):
        first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    expected = second(lambda x, w: (x * x * w).sum(0), [torch.tensor(a, requires_grad=True) for a in arrays])
    for axes in (None, "x"):
        function = rt.manual(
            lambda x, w: rt.all_reduce((x * x * w).sum(0), axis="x"), (rows, whole), whole, axes=axes
        )
        inputs = [leaf(rt, arrays[0], dc.ShardingSpec(mesh, ["y", "x"])), leaf(rt, arrays[1], whole)]
        case.close(second(function, inputs), expected, f"manual over {axes}", atol=1e-5)
    # This time DTensor makes a pending sum, and distcore carries it out.
    arrays = case.random((2 * mesh.size, 4)) / 8, arrays[1]
    expected = second(lambda x, w: (x * x * w).sum(0), [torch.tensor(a, requires_grad=True) for a in arrays])
    inputs = [leaf(rt, arrays[0], rows), leaf(rt, arrays[1], whole)]
    case.close(second(lambda x, w: rt.replicate((x * x * w).sum(0)), inputs), expected, atol=1e-5)


def check_automatic_axes_stay_split_and_mix_with_constants(case):
    rt, mesh = case.rt, grid(case)
    n, rows, both = mesh.axes["x"], dc.ShardingSpec(mesh, ["x"]), dc.ShardingSpec(mesh, ["x", "y"])
    array, scale = case.random((2 * n, 4)), torch.arange(4.0)

    def function(x):
        scaled = rt.mesh_split(x * scale, mesh, [-1, "y"])
        pair = rt.all_reduce([scaled, x], axis="x")
        moved = [rt.all_gather(x, axis="x"), rt.all_to_all(x, axis="x"), rt.reduce_scatter(x, axis="x")]
        for value in (x, *pair, *moved):
            case.expect(value.device_mesh.mesh_dim_names == ("y",))
            case.expect(value.to_local().shape[1] == 4 // mesh.axes["y"], str(value.placements))
        filled = torch.zeros(2, 4)
        filled[0] = x[0]
        filled[1] += rt.replicate(x)[1]
        return pair[0] + pair[1] + filled

    tensor = leaf(rt, array, both)
    result = rt.manual(function, rows, rows, axes="x")(tensor)
    case.equal(result, np.tile(array.reshape(n, 2, 4).sum(0) * (scale.numpy() + 1), (n, 1)) + array)
    result.sum().backward()
    case.placed(tensor.grad, np.broadcast_to(n * (scale.numpy() + 1) + 1, array.shape), both)


def check_gradients_pass_through_fused_collectives(case):
    rt, mesh = case.rt, case.rt.mesh(x=-1)
    array, rows = case.random((mesh.size, 2)), dc.ShardingSpec(mesh, ["x"])
    tensor = leaf(rt, array, rows)
    first, second = rt.manual(lambda x: rt.all_reduce([x, x * x]), rows, dc.ShardingSpec(mesh, []))(tensor)
    (first + second).sum().backward()
    case.placed(tensor.grad, 1 + 2 * array, rows)


def check_a_backward_pass_that_would_not_meet_is_refused(case):
    rt, mesh = case.rt, case.rt.mesh(x=-1)
    array, rows = case.random((mesh.size, 2)), dc.ShardingSpec(mesh, ["x"])

    def branching(x):
        received = rt.broadcast(x)
        return x if rt.axis_index() == 0 else received

    result = rt.manual(branching, rows, rows)(leaf(rt, array, rows))
    case.equal(result, np.tile(array[:1], (mesh.size, 1)))
    with case.raises(dc.ShardingError, "torch.where"):
        result.sum().backward()


def check_the_gradient_of_a_captured_parameter_is_refused(case):
    rt, mesh = case.rt, case.rt.mesh(x=-1)
    array, rows = case.random((mesh.size, 2)), dc.ShardingSpec(mesh, ["x"])
    scale, tensor = torch.nn.Parameter(torch.full((2,), 3.0)), leaf(rt, array, rows)
    scaled = rt.manual(lambda x: x * scale, rows, rows)
    case.placed(torch.autograd.grad(scaled(tensor).sum(), tensor)[0], np.full_like(array, 3), rows)
    for argument in (tensor, array):
        with case.raises(dc.ShardingError, "closes over"):
            scaled(argument).sum().backward()
    case.expect(scale.grad is None)


def check_the_collectives_of_dtensor_are_checked_and_carried_by_distcore(case):
    rt, size = case.rt, case.rt.world_size
    mesh = rt.to_native(dc.Mesh({"x": size}, list(reversed(range(size)))))
    terms = torch.from_numpy(case.per_rank((7, 2)))

    def pending(op, term=terms[rt.rank]):
        return DTensor.from_local(term, mesh, [Partial(op)])

    wanted = {"sum": terms.sum(0), "avg": terms.mean(0), "min": terms.amin(0), "max": terms.amax(0)}
    for (op, whole), dim in zip(wanted.items(), (0, 1, 1, 0), strict=True):
        case.close(pending(op).full_tensor(), whole, op, atol=1e-6)
        case.expect(activity.latest()[0].name == "DTensor's all_reduce")
        scattered = pending(op).redistribute(placements=[Shard(dim)])
        case.expect(activity.latest()[0].name == "DTensor's reduce_scatter")
        case.close(scattered.full_tensor(), whole, op, atol=1e-6)
        case.expect(activity.latest()[0].name == "DTensor's all_gather")
    # These stay with PyTorch.
    case.close(pending("product").full_tensor(), terms.prod(0), atol=1e-6)
    case.expect(pending("sum", torch.tensor([1j])).full_tensor().item() == size * 1j)
    with case.raises(MismatchError, "DTensor's all_reduce"):
        pending("sum", torch.ones(rt.rank)).full_tensor()


def check_collectives_left_to_pytorch_release_the_gil(case):
    """Gloo's threads need it to drop a tensor, and meanwhile hold the lock of the queue for the next call."""
    size = case.rt.world_size
    case.rt.to_native(case.rt.mesh(x=-1))
    name, operators = torch.distributed.group.WORLD.group_name, torch.ops._c10d_functional
    for step in range(500):
        gathered = operators.all_gather_into_tensor(torch.full((3,), step), size, name)
        operators.wait_tensor(gathered)
    case.equal(gathered, np.full(3 * size, step))


def check_the_all_reduce_of_compiled_code_meets_that_of_eager_code(case):
    """Inductor works in place, and a rank that has recompiled too often runs eagerly."""
    rt, operators = case.rt, torch.ops._c10d_functional
    name, terms = rt.to_native(rt.mesh(x=-1)).get_group().group_name, case.per_rank((5,))
    own = torch.tensor(terms[rt.rank])
    total = operators.wait_tensor(
        (operators.all_reduce_ if rt.rank else operators.all_reduce)(own, "sum", name)
    )
    case.equal([total, own], [terms.sum(0), terms.sum(0) if rt.rank else terms[0]])


def check_sharded_calls_in_a_compiled_function(case):
    rt = case.rt
    spec, array = dc.ShardingSpec(rt.mesh(x=-1), ["x"]), case.random((rt.world_size, 2))
    total = rt.manual(rt.all_reduce, spec, spec)
    x = leaf(rt, array, spec)
    loss = torch.compile(lambda x: rt.mean(total(x)), backend="eager")(x)
    loss.backward()
    case.close(rt.gather(loss), array.sum(0).mean())
    case.close(rt.gather(x.grad), np.full_like(array, 0.5))
    case.equal(torch.compile(rt.gather, backend="eager")(x), array)


def check_uneven_shards_in_a_compiled_function(case):
    rt = case.rt
    array = case.random((2 * rt.world_size + 1, 2))
    x = leaf(rt, array, dc.ShardingSpec(rt.mesh(x=-1), ["x"]))
    torch.compile(lambda x: rt.local_shards(x)[0].square().sum(), backend="eager")(x).backward()
    case.close(rt.gather(x.grad), 2 * array)


def check_annotations_that_move_nothing_stay_in_the_graph(case):
    def annotated(x):
        return rt.reshape_dim(rt.mesh_split(rt.split(x, 0, None), None, None), 0, 2)

    rt, array = case.rt, case.random((4,))
    case.equal(
        torch.compile(annotated, backend="eager", fullgraph=True)(rt.tensor(array)), array.reshape(2, 2)
    )


def check_a_mesh_of_another_thread_leaves_the_traffic_where_it_is(case):
    rt = case.rt
    mesh = rt.to_native(rt.mesh(x=-1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rt.to_native, rt.mesh(elsewhere=-1)).result()
    rt.barrier()
    total = DTensor.from_local(torch.ones(3), mesh, [Partial()]).full_tensor()
    case.equal(total, np.full(3, rt.world_size, np.float32))
    case.expect(activity.latest()[0].name == "DTensor's all_reduce")
