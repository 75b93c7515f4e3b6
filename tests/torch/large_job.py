"""One process that plays a rank of 1,024 on GPUs. Its engine only records, and its peers echo what it sends.

It prints, as JSON, what a steady step of each plan asks of them.
"""

import collections
import contextlib
import json
import random
import threading
import time
import weakref
from unittest import mock

import gpu_stand_ins as gpu
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import distcore as dc
from distcore.backend import Job, Network
from distcore.cluster import Device
from distcore.control import threads
from distcore.control.checks import CollectiveChecker, RankChecks
from distcore.control.checks.rounds import SocketRounds
from distcore.runtime.forks import Resources
from distcore.runtime.runtime import Runtime
from distcore_torch import backend
from distcore_torch.parallel.data import buckets, schedules
from distcore_torch.parallel.fsdp import units
from distcore_torch.parallel.fsdp.exchange import Exchange

RANKS, RANK, WIDTH = 1024, 5, 256
RULES = {"*.up": {"out": "model"}, "*.down": {"in": "model"}}
PLANS = {
    "data": None,
    "fsdp": dc.Plan(mesh={"replica": -1, "data": 128}, fsdp="data"),
    "hybrid": dc.Plan(mesh={"data": -1, "model": 8}, rules=RULES, fsdp="data"),
    "tensor and data": dc.Plan(mesh={"data": -1, "model": 8}, rules=RULES),
}
seen = collections.defaultdict(list)
delays = random.Random(0)
longest_delay = 0.0


class Engine:
    """A group of `torch.distributed` whose members all have this rank's values."""

    def __init__(self, name, size):
        self._name, self._size = f"{name.split()[0]} of {size}", size

    def _launch(self, op, tensor):
        time.sleep(delays.random() * longest_delay)
        is_aside = gpu.current_stream() is not gpu.MAIN
        seen["launches"].append([op, self._name, tensor.numel(), str(tensor.dtype), is_aside])
        seen["threads"].append(threading.current_thread().name.partition("-")[0])
        return mock.Mock()

    def allreduce(self, tensors, options):
        return self._launch("all_reduce", tensors[0])

    def broadcast(self, tensors, options):
        return self._launch("broadcast", tensors[0])

    def _allgather_base(self, result, tensor):
        result.view(self._size, -1)[:] = tensor
        return self._launch("all_gather", tensor)

    def alltoall_base(self, result, tensor, *options):
        result.copy_(tensor)
        return self._launch("reduce_scatter", tensor)


class Groups:
    def __init__(self, job, device):
        dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=RANKS)

    def connect(self, ranks, name):
        seen["connected"].append(name)
        return {"cpu": Engine(name, len(ranks))}

    def register(self, ranks, name):
        return dist.new_group(list(ranks))

    def close(self, has_failed):
        dist.destroy_process_group()


class Messenger:
    rank = RANK

    def send(self, rank, channel, message, start):
        self._last = message
        seen["messages"].append(rank)

    def receive(self, rank, channel, start):
        return self._last

    close = close_channel = lambda *_: None


def counting(spread):
    def counted(rounds, *args):
        seen["rounds"].append(len(rounds._ranks))
        return spread(rounds, *args)

    return counted


def on_main_stream(function):
    """Note on which stream an autograd node is made, since its backward runs there."""

    def noted(*args):
        seen["nodes aside"].append(gpu.current_stream() is not gpu.MAIN)
        return function(*args)

    return noted


def following_inputs(method, find):
    """Check that the gradients which a side stream reads are alive when the program's stream joins it."""

    def followed(*args):
        if (stream := gpu.current_stream()) is not gpu.MAIN:
            references = [weakref.ref(each) for each in find(args[-1]) if each is not None]
            stream.pending.append(lambda: seen["inputs alive"].extend(r() is not None for r in references))
        return method(*args)

    return followed


@contextlib.contextmanager
def runtime():
    def reduce(value, combine):
        return combine(dict.fromkeys(range(RANKS), value))

    cluster = dc.Cluster(
        rank=RANK, world_size=RANKS, local_rank=RANK, local_world_size=8, coordinator="127.0.0.1:1"
    )
    job = Job(cluster=cluster, devices_per_process=1, timeout=30.0, host="127.0.0.1", reduce=reduce)
    memory = mock.Mock(reason="none", channel=lambda *_: None)
    watchdog = mock.Mock(rank=RANK, reduce=reduce, timeout=30.0)
    watchdog.membership.requests = mock.Mock(size=RANKS, handlers={})
    with Resources() as resources:
        resources.enter_context(threads.owning_job())
        started = backend.TorchBackend(job)
        resources.callback(started.close)
        checks = RankChecks(started.ops, memory, Messenger(), watchdog)
        devices = [Device(rank, rank, 0, "cpu", rank // 8) for rank in range(RANKS)]
        network = Network(started.ops, started.engine, memory, devices, RANK, checks)
        rt = Runtime(started, network, resources, cluster)
    with rt:
        yield rt


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.BatchNorm1d(WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.shift = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) + self.shift


def steps(plan, depth):
    """Return what three steps do: a steady one, one on another thread with delays, one without a gradient."""
    global longest_delay
    with runtime() as rt:
        model = rt.distribute(nn.Sequential(*(Block() for _ in range(depth))), plan)
        optimizer, found = torch.optim.SGD(model.parameters(), 0.0), []
        for step in range(1, 9):
            model[-1].shift.requires_grad_(step != 8)
            longest_delay = 0.003 * (step == 7)
            x, labels = rt.shard_batch((torch.ones(2 * RANKS, WIDTH), torch.arange(2 * RANKS) % WIDTH))
            loss = nn.functional.cross_entropy(model(x), labels)
            gpu.backward_elsewhere(loss) if step == 7 else loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(dict(seen))
            seen.clear()
        longest_delay = 0.0
        return found[-3:]


with (
    gpu.side_streams(),
    mock.patch.object(backend, "ProcessGroups", Groups),
    mock.patch.object(schedules, "BUCKET_BYTES", 1000),
    mock.patch.object(CollectiveChecker, "_term", return_value=0),  # An echo would not cancel it.
    mock.patch.object(SocketRounds, "_spread", counting(SocketRounds._spread)),
    mock.patch.object(units._Starting, "apply", on_main_stream(units._Starting.apply)),
    mock.patch.object(Exchange, "scatter", following_inputs(Exchange.scatter, list)),
    mock.patch.object(buckets.Averaging, "run", following_inputs(buckets.Averaging.run, dict.values)),
):
    print(json.dumps({name: [steps(plan, depth) for depth in (3, 6)] for name, plan in PLANS.items()}))
