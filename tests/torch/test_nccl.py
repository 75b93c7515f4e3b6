"""What distcore asks of NCCL and of CUDA's streams, and in which order. Stand-ins record it, with no GPU."""

import threading
from unittest import mock

import gpu_stand_ins as gpu
import pytest
import torch
import torch.distributed as dist

import distcore as dc
from distcore.backend import Job, Worker
from distcore_torch import _private
from distcore_torch.cluster import ProcessGroups
from distcore_torch.devices import StreamWorker


@pytest.fixture
def nccl(monkeypatch):
    """Return the groups of a GPU's process, and the record of its NCCL group and its stream."""
    record = mock.Mock()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(_private, "nccl_group", lambda *_: record)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: record)
    monkeypatch.setattr(Job, "direct_nccl", lambda _: None)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    job = Job(
        cluster=dc.Cluster(),
        devices_per_process=1,
        timeout=5,
        host="127.0.0.1",
        reduce=lambda value, combine: combine({0: value}),
    )
    groups = ProcessGroups(job, torch.device("cuda"))
    groups.connect([0], "test")
    yield groups, record
    groups.close(has_failed=False)
    dist.destroy_process_group()


@pytest.mark.parametrize(("has_failed", "expected"), [(False, "shutdown"), (True, "abort")])
def test_closing_waits_for_nccl_only_after_success(nccl, has_failed, expected):
    groups, record = nccl
    groups.close(has_failed)
    assert [name for name, *_ in record.method_calls] == ["eager_connect_single_device", expected]


def test_no_optimizer_steps_on_what_an_aborted_kernel_left(nccl):
    groups, record = nccl
    groups._job = mock.Mock(cluster=mock.Mock(world_size=2))  # One process has nobody to wait for.
    weight = torch.ones(1, requires_grad=True)
    weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight], lr=1)
    optimizer.step()
    record.synchronize.side_effect = groups.abort  # As the watchdog does while the host waits.
    with pytest.raises(dc.CommunicationError, match="gradients may be incomplete"):
        optimizer.step()
    assert weight.item() == 0


def test_a_started_reduction_tells_its_stream_of_its_inputs():
    borrowed = []

    def borrow(_, tensors):
        borrowed.extend((threading.current_thread().name, each.tolist()) for each in tensors)

    with dc.init("torch") as rt, mock.patch.object(type(rt.backend.async_worker), "borrow", borrow):
        handle = rt.start_all_reduce([torch.ones(1), torch.zeros(2)], "mean")
        Worker.close(rt.backend.async_worker)
        assert borrowed == [("distcore-worker", [1]), ("distcore-worker", [0, 0])]
        handle.wait()


def test_a_result_waits_for_no_later_task():
    def task(number):
        gpu.current_stream().pending.append(lambda: awaited.append(number))
        return [torch.ones(1)]

    with gpu.side_streams():
        worker, awaited = StreamWorker([]), []
        jobs = [worker.start(lambda number=number: task(number)) for number in range(3)]
        worker.receive(jobs[1].result())
        assert awaited == [0, 1]
        worker.wait()
        assert awaited == [0, 1, 2]
