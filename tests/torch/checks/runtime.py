"""Tensors in collectives, and the life of the process groups."""

import contextlib
import gc
import ipaddress
import os
import socket
from pathlib import Path
from unittest import mock

import attrs
import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist
from last_steps import STEPS, errors_at_close, expect_a_refused_save
from replicas import Pair, mlp, plain_loss, small_buckets
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import distcore as dc
from distcore_torch.ddp import register_comm_hook

ALGORITHMS = ("auto", "native")


def check_in_place_on_parameters_and_views(case):
    rt = case.rt
    for algorithm in ALGORITHMS:
        parameter = torch.nn.Parameter(torch.ones(3))
        loss = parameter.square().sum()
        case.expect(rt.all_reduce(parameter, inplace=True, algorithm=algorithm) is parameter)
        case.equal(parameter, np.full(3, rt.world_size, np.float32))
        with case.raises(RuntimeError, "modified by an inplace operation"):
            loss.backward()
        whole, expected = torch.ones(3, 4), np.ones((3, 4), np.float32)
        rt.all_reduce([whole[:, 1], whole[1:, 2:].T], inplace=True, algorithm=algorithm)
        expected[:, 1] = expected[1:, 2:] = rt.world_size
        case.equal(whole, expected)
        with case.raises(dc.ArgumentError, "broadcast view"):
            rt.all_reduce(torch.ones(1).expand(3), inplace=True, algorithm=algorithm)
        mean = torch.full((3,), 2.0 * rt.rank)
        for tensor in (torch.inference_mode()(mean.clone)(), mean):
            case.expect(rt.all_reduce(tensor, op="mean", inplace=True, algorithm=algorithm) is tensor)
            case.close(tensor, np.full(3, rt.world_size - 1))
        with torch.inference_mode():
            case.equal(
                rt.all_reduce(torch.tensor([1]), inplace=True, algorithm=algorithm),
                [np.int64([rt.world_size])],
            )


def check_inputs_and_results_stay_ordinary_tensors(case):
    for algorithm in ALGORITHMS:
        tensor = torch.ones(3)
        first, second = case.rt.all_reduce([tensor, tensor], algorithm=algorithm)
        case.expect(tensor.resize_(1000).shape == (1000,))
        first.mul_(torch.ones(3, requires_grad=True))
        case.equal(second, np.full(3, case.rt.world_size, np.float32))


def check_bfloat16_and_sparse_tensors(case):
    rt = case.rt
    array = np.array([[1.5, -2], [3e38, 0]], ml_dtypes.bfloat16)
    case.expect(torch.equal(rt.tensor(array.T), torch.tensor([[1.5, 3e38], [-2, 0]], dtype=torch.bfloat16)))
    case.expect(rt.to_numpy(rt.tensor(array).T).tobytes() == array.T.tobytes())
    case.equal(rt.all_reduce(torch.eye(2).to_sparse()), np.eye(2, dtype=np.float32) * rt.world_size)


def check_permute(case):
    rt = case.rt
    group = rt.backend.network.world().native
    mine = torch.full((2, 2), rt.rank + 1)
    ring = [(rank, (rank + 1) % rt.world_size) for rank in range(rt.world_size)]
    case.equal(group.permute(mine, ring), np.full((2, 2), (rt.rank - 1) % rt.world_size + 1))
    case.equal(group.permute(mine, [(1, 0)]), np.full((2, 2), 2 if rt.rank == 0 else 0))


def check_a_collective_in_a_compiled_function(case):
    for algorithm in ALGORITHMS:
        step = torch.compile(
            lambda x, a=algorithm: case.rt.all_reduce(x + 1, algorithm=a) * 2, backend="eager"
        )
        for value in (1, 2):
            case.equal(step(torch.tensor([value])), np.int64([2 * (value + 1) * case.rt.world_size]))


def check_dtensors_work_and_are_refused_by_collectives(case):
    mesh = init_device_mesh("cpu", (case.rt.world_size,))
    sharded = distribute_tensor(torch.arange(6.0), mesh, [Shard(0)])
    case.equal(sharded.full_tensor(), np.arange(6, dtype=np.float32))
    with case.raises(dc.ArgumentError, "global tensor"):
        case.rt.all_reduce(sharded)


def check_packing_and_compaction_read_no_value_on_the_host(case):
    """On a GPU, each of these would wait for the device."""
    rt, tensors = case.rt, [torch.ones(3), torch.ones(2, 5)]
    reducers = [
        dc.BatchAllReduce(rt, algorithm, op="mean", compact=True, error_feedback=True, **packing)
        for algorithm, packing in (("native", {"num_splits": 2}), ("xring", {"small_max_bytes": 64}))
    ]
    reads = ("__bool__", "__float__", "__index__", "__int__", "cpu", "item", "nonzero", "numpy", "tolist")
    with contextlib.ExitStack() as forbidden:
        forbidden.enter_context(mock.patch.multiple(torch.Tensor, **dict.fromkeys(reads)))
        forbidden.enter_context(mock.patch.multiple(rt.backend.ops, from_numpy=None, to_numpy=None))
        means = [reduce([tensors])[0] for reduce in reducers]
        mean, (clipped, _) = rt.mean(tensors[1]), rt.clip_by_global_norm(tensors, 10.0)
    case.close([means, mean, clipped], [[tensors] * 2, 1.0, tensors])


def check_only_loopback_is_listened_on(case):
    hosts = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(entry).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(entry.name))) as own:
                    if own.family != socket.AF_UNIX and own.getsockopt(
                        socket.SOL_SOCKET, socket.SO_ACCEPTCONN
                    ):
                        hosts.append(own.getsockname()[0])
    case.expect(hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts), str(hosts))


def another_runtime(case, **options):
    port = case.rt.broadcast(dc.Address.free().port)
    return dc.init("torch", cluster=attrs.evolve(case.rt.cluster, coordinator=f"127.0.0.1:{port}"), **options)


def check_a_change_in_the_last_steps_is_noticed_and_one_after_them_is_allowed(case):
    def train(rt, when, drops=False):
        model = rt.distribute(torch.nn.Linear(3, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(1, STEPS + 1):
            if step == when and rt.rank == 0:
                model.bias.detach().numpy()[0] += 1
            model(rt.shard_batch(torch.ones(6, 3))).square().mean().backward()
            optimizer.step()
        if when is None and rt.rank == 0:
            model.load_state_dict(torch.nn.Linear(3, 2).state_dict())
        if drops:
            memory = StorageWeakRef(model.bias.untyped_storage())
            model = optimizer = None
            gc.collect()
            case.expect(memory.expired(), "the dropped model's memory is still in use")
        elif when:
            expect_a_refused_save(case, rt, model, r"parameter of shape \(2,\)")
        return model

    case.expect(errors_at_close(case, lambda rt: train(rt, STEPS), in_turn=True) > 0)
    case.expect(errors_at_close(case, lambda rt: train(rt, None)) == 0)
    case.expect(errors_at_close(case, lambda rt: train(rt, STEPS, drops=True)) > 0)
    case.expect(errors_at_close(case, lambda rt: train(rt, None, drops=True)) == 0)


def check_a_rank_that_leaves_out_part_of_a_step_is_noticed(case):
    def train(rt, plan, left_out, steps):
        model = rt.distribute(torch.nn.Linear(32, 48, bias=False), plan)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(1, steps + 1):
            fault = left_out if step == 3 and rt.rank == 1 else None
            if fault != "zero_grad":
                optimizer.zero_grad(set_to_none=step % 2 == 0)
            model(rt.shard_batch(torch.ones(6, 32))).square().mean().backward()
            model.requires_grad_(fault != "training")
            if fault != "step":
                optimizer.step()
        return model

    for plan in None, dc.Plan(fsdp="data"), dc.Plan({"model": -1}, {"weight": ["model", "-"]}):
        for left_out in "step", "zero_grad", "training":
            with case.raises(dc.DriftError, r"optimizer's step at \S+runtime.py:\d+.*rank 0 and rank 1"):
                train(case.rt, plan, left_out, 4)
        expect_a_refused_save(case, case.rt, train(case.rt, plan, "step", 3), "optimizer's step")
        case.rt.backend.network.last_steps.forget()


def check_a_second_runtime_takes_a_model_over(case):
    pair = Pair(case)
    with another_runtime(case) as other:
        other.distribute(pair.model)
        pair.check()
    total = torch.ones(1)
    dist.all_reduce(total)
    case.equal(total, np.float32([case.rt.world_size]))
    case.rt.distribute(pair.model)
    pair.check()


def check_a_rank_that_never_arrives(case):
    with another_runtime(case, timeout=3) as rt:
        if rt.rank == 0:
            with case.raises(dc.CommunicationTimeoutError, "Ranks? 1.* did not arrive in time.* 3 s"):
                rt.all_reduce(torch.ones(3), algorithm="native")
        case.rt.barrier()


def check_a_rank_that_has_left(case):
    with another_runtime(case) as rt:
        model = rt.distribute(mlp())
        wrapped = DistributedDataParallel(mlp())
        register_comm_hook(rt, wrapped)
        case.rt.barrier()
        if rt.rank == 0:
            with small_buckets(), case.raises(dc.CommunicationError):
                plain_loss(model, 0).backward()
            with case.raises(dc.CommunicationError):
                plain_loss(wrapped, 0).backward()
            with case.raises(dc.CommunicationError, "Ranks? [12].* left the job"):
                rt.all_reduce(torch.ones(3), algorithm="native")
    case.rt.barrier()
