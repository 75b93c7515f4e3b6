"""The checkpoint manager in a job of several ranks."""

import contextlib
import itertools
import shutil
import signal
import tempfile
import types
import warnings
from unittest import mock

import attrs
import numpy as np

import distcore as dc
from distcore.checkpoint import api, termination
from distcore.errors import ArgumentError, CheckpointError
from distcore.runtime.parts import parts_of

SIZE = 120_000


@contextlib.contextmanager
def shared_directory(rt):
    path = rt.backend.job.exchange(tempfile.mkdtemp() if rt.rank == 0 else None)[0]
    yield path
    rt.barrier()
    if rt.rank == 0:
        shutil.rmtree(path)


def state_at(rt, step):
    return {"w": rt.shard(np.full(SIZE, step, "f4"), dc.ShardingSpec(rt.mesh(data=-1), ("data",)))}


def check_background_saves_run_beside_collectives(case):
    rt = case.rt
    with shared_directory(rt) as path:
        with dc.checkpoint.Manager(rt, path, every=5, keep=2, asynchronous=True) as manager:
            for step in range(1, 23):
                case.equal(rt.all_reduce(rt.tensor(np.ones(2))), np.full(2, float(rt.world_size)))
                manager.maybe_save(step, state_at(rt, step))
            manager.finish(22, state_at(rt, 22))
        case.expect(manager.steps() == [20, 22])
        seen = [(step, rt.gather(state["w"])[-1]) for step, state in manager.follow(state_at(rt, 0))]
        case.expect(seen == [(20, 20), (22, 22)])


def check_all_ranks_fall_back_from_damage_that_one_would_read(case):
    rt = case.rt
    with shared_directory(rt) as path, dc.checkpoint.Manager(rt, path) as manager:
        for step in (1, 2):
            manager.save(step, state_at(rt, step))
        if rt.rank == 0:
            with max(manager.path(2).glob("*.safetensors")).open("r+b") as file:
                file.seek(100_000)
                file.write(b"\xff")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step, state = manager.restore(state_at(rt, 0))
        case.expect(step == 1 and any("step 2" in str(warning.message) for warning in caught))
        case.equal(state, {"w": np.ones(SIZE, "f4")})


def check_sigterm_on_one_rank_stops_all_at_one_step(case):
    rt = case.rt
    with shared_directory(rt) as path:
        with case.raises(SystemExit, "143"), dc.checkpoint.Manager(rt, path) as manager:
            for step in range(1, 1000):
                if (rt.rank, step) == (rt.world_size - 1, 300):
                    signal.raise_signal(signal.SIGTERM)
                manager.maybe_save(step, {"step": step})
        case.expect(rt.backend.job.exchange(step) == [step] * rt.world_size and 300 <= step <= 364)
        case.expect(manager.restore({"step": 0}) == (step, {"step": step}))


def check_a_step_that_is_not_saved_costs_one_exchange_at_most(case):
    rt = case.rt
    rounds, reduces = parts_of(rt, "a test").network.checker()._rounds, []

    def group_of(*arguments, original=api.group_of):
        group = original(*arguments)
        reduces.append(mock.Mock(wraps=group.reduce))
        return attrs.evolve(group, reduce=reduces[-1])

    for seconds, expected in (1, 128), (0.001, 2):
        clock, counts = types.SimpleNamespace(monotonic=mock.Mock(return_value=0)), []
        with (
            mock.patch.object(termination, "time", clock),
            mock.patch.object(rounds, "agree", wraps=rounds.agree) as agree,
            mock.patch.object(api, "group_of", group_of),
            shared_directory(rt) as path,
            dc.checkpoint.Manager(rt, path, every=1000) as manager,
        ):
            for step in range(1, 257):
                clock.monotonic.return_value = step * seconds
                manager.maybe_save(step, {})
                counts.append(agree.call_count + sum(each.call_count for each in reduces))
        costs = [after - before for before, after in itertools.pairwise(counts[127:])]
        case.expect((max(costs), sum(costs)) == (1, expected), str(costs))


def check_finish_compares_the_state_with_a_step_of_another_layout(case):
    rt = case.rt
    with shared_directory(rt) as path, dc.checkpoint.Manager(rt, path) as manager:
        manager.save(1, {"w": np.ones(SIZE, "f4"), "own": np.full(2, rt.rank), "rank": rt.rank})
        _, state = manager.restore(state_at(rt, 0) | {"own": np.zeros(2, int), "rank": 0})
        before = (manager.path(1) / "manifest.json").read_bytes()
        manager.finish(1, state)
        case.expect((manager.path(1) / "manifest.json").read_bytes() == before)
        changed = np.append(np.ones(SIZE - 1), 5).astype("f4")
        spec = dc.ShardingSpec(rt.mesh(data=-1), ("data",))
        manager.finish(1, state | {"w": rt.shard(changed, spec)})
        case.equal(dc.checkpoint.read(path)["w"], changed)


def check_mistakes_on_one_rank_raise_on_all(case):
    rt = case.rt
    with shared_directory(rt) as path, dc.checkpoint.Manager(rt, path) as manager:
        with case.raises(ArgumentError, "different steps"):
            manager.save(rt.rank, {})
        manager.save(5, {})
        with case.raises(CheckpointError, "would be resumed in its place"):
            manager.save(4, {})


def check_a_directory_that_only_one_rank_sees_is_named_and_not_called_damaged(case):
    rt = case.rt
    with shared_directory(rt) as path:
        with dc.checkpoint.Manager(rt, f"{path}/0") as manager:
            manager.save(1, {"step": 1})
        with case.raises(CheckpointError, "Rank 1 does not see what rank 0 finds"):
            dc.checkpoint.Manager(rt, f"{path}/{rt.rank}").restore({"step": 0})
        with case.raises(CheckpointError, "Rank 1 sees .* and rank 0 does not"):
            dc.checkpoint.Manager(rt, f"{path}/{1 - rt.rank}").restore({"step": 0})
