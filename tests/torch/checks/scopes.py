"""The scopes of a forward pass, in an activation checkpoint's recomputation on another thread."""

import torch
from gpu_stand_ins import backward_elsewhere
from torch.utils.checkpoint import checkpoint

import distcore as dc
from distcore import sharding


def check_a_recomputation_has_the_scopes_of_the_mesh(case):
    mesh, seen = case.rt.mesh(x=-1, y=1), []

    def noting(x):
        seen.append(
            (sharding.current_mesh(), sharding.current_dim_prefix(), sharding.current_manual_axes(mesh))
        )
        return x.sin()

    for reentrant in (False, True):
        with sharding.default_mesh(mesh), sharding.dim_prefix("x"), sharding.manual_axes("y"):
            loss = checkpoint(noting, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum()
        backward_elsewhere(loss)
    case.expect(seen == [(mesh, ("x",), ("y",))] * 4, str(seen))


def check_a_recomputation_stays_per_rank(case):
    rt, seen = case.rt, []
    rows, names = rt.shard_batch((torch.ones(2 * rt.world_size), dc.PerExample("ab" * rt.world_size)))

    def noting(x):
        seen.append((len(rows), len(names)))
        return x.sin()

    for reentrant in (False, True):
        with rt.per_rank():
            loss = checkpoint(noting, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum()
        backward_elsewhere(loss)
    case.expect(seen == [(2, 2)] * 4, str(seen))


def check_a_recomputation_stays_in_its_manual_function(case):
    rt, mesh = case.rt, case.rt.mesh(x=-1)
    array, rows = case.random((mesh.size, 2)), dc.ShardingSpec(mesh, ["x"])

    def squared_total(x):
        case.expect(sharding.current_manual_axes(mesh) == ("x",))
        return rt.all_reduce(x, axis="x") ** 2

    tensor = rt.shard(array, rows).requires_grad_()
    result = rt.manual(lambda x: checkpoint(squared_total, x, use_reentrant=False), rows, rows)(tensor)
    backward_elsewhere(result.sum())
    case.close(tensor.grad, (2 * mesh.size * array.sum(0))[None].repeat(mesh.size, 0), atol=1e-5)


def check_no_sync_holds_on_the_thread_of_the_backward_pass(case):
    rt = case.rt
    model = rt.distribute(torch.nn.Linear(1, 1, bias=False))
    with rt.no_sync():
        backward_elsewhere(model(torch.full((1, 1), float(rt.rank))).sum())
    backward_elsewhere(model(torch.ones(1, 1)).sum())
    case.close(model.weight.grad, torch.tensor([[(rt.world_size - 1) / 2 + 1]]))
