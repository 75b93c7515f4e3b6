import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
from store_ranks import data_files, flip

import distcore as dc
from distcore.checkpoint import Manager, api
from distcore.checkpoint.store import saving
from distcore.errors import ArgumentError, CheckpointError, CommunicationTimeoutError

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("error")]

BOTH_WAYS = pytest.mark.parametrize("asynchronous", [False, True])
TRAINER = """
import sys, time
import numpy as np
import distcore as dc

with dc.init("numpy") as rt, dc.checkpoint.Manager(rt, sys.argv[1], every=int(sys.argv[2])) as manager:
    done, state = manager.restore({"w": np.zeros(3)})
    for step in range(done + 1, int(sys.argv[3]) + 1):
        state["w"] += 1
        manager.maybe_save(step, state)
        print(step, flush=True)
        time.sleep(0.01)
    manager.finish(step, state)
"""


@pytest.fixture
def rt():
    with dc.init("numpy", devices_per_process=2) as rt:
        yield rt


def state_at(step):
    return {"a": np.full(50_000, step, "f4"), "z": np.full(50_000, -step, "f4"), "step": step}


def assert_at(state, step):
    np.testing.assert_equal(state, state_at(step))


def save_steps(rt, directory, steps, **options):
    with Manager(rt, directory, **options) as manager:
        for step in steps:
            manager.save(step, state_at(step))
    return manager


def damage(manager, step):
    """Alter the last tensor, which a load reaches only after it has changed the first."""
    (file,) = data_files(manager.path(step))
    flip(file, 390_000)
    return file


@BOTH_WAYS
def test_it_saves_every_n_steps_and_keeps_the_last_k(rt, tmp_path, asynchronous):
    with Manager(rt, tmp_path / "run", every=3, keep=2, asynchronous=asynchronous) as manager:
        like = state_at(0)
        assert manager.restore(like) == (0, like)
        assert (manager.latest_step(), (tmp_path / "run").exists()) == (None, False)
        assert [step for step in range(1, 14) if manager.maybe_save(step, state_at(step))] == [3, 6, 9, 12]
    assert sorted(os.listdir(tmp_path / "run")) == ["step-00000009", "step-00000012"]
    step, state = Manager(rt, tmp_path / "run").restore(state_at(0))
    assert step == manager.latest_step() == 12
    assert_at(state, 12)
    assert_at(manager.restore(state, step=9)[1], 9)


def test_a_multiple_that_is_left_out_is_made_up_for(rt, tmp_path):
    def saved(steps):
        with Manager(rt, tmp_path, every=10) as manager:
            manager.restore(state_at(0))
            return [step for step in steps if manager.maybe_save(step, state_at(step))]

    assert saved([11, 12, 19, 20, 23, 47, 49]) == [11, 20, 47]
    assert saved([48, 52, 53]) == [52]
    assert saved([61]) == [61]


def test_damage_in_the_middle_of_a_plain_load_is_named(rt, tmp_path):
    file = damage(save_steps(rt, tmp_path, [1]), 1)
    with pytest.raises(CheckpointError, match=rf"{file.name} is damaged"):
        dc.checkpoint.load(rt, tmp_path, state_at(0))


def test_a_step_is_not_saved_twice(rt, tmp_path):
    before = data_files(save_steps(rt, tmp_path, [4]).path(4))
    with Manager(rt, tmp_path, every=2) as manager:
        step, state = manager.restore(state_at(0))
        assert not manager.maybe_save(step, state)
        manager.finish(step, state)
    assert data_files(manager.path(4)) == before


def test_steps_are_ordered_as_numbers(rt, tmp_path):
    assert save_steps(rt, tmp_path, [0, 9, 99_999_999, 100_000_000], keep=2).steps() == [
        99_999_999,
        100_000_000,
    ]


def test_partial_checkpoints_are_never_chosen_and_are_cleared_by_the_writer(rt, tmp_path):
    manager = save_steps(rt, tmp_path, [1])
    manager.path(2).mkdir()
    for ending in ("writing", "0.safetensors", "1.safetensors.tmp"):
        (manager.path(2) / f"ckpt_dev-0-of-1.0123456789abcdef.{ending}").touch()
    with Manager(rt, tmp_path, every=10) as manager:
        assert manager.restore(state_at(0))[0] == 1
        assert manager.path(2).exists()  # It may be another job's save, still running.
        manager.maybe_save(2, state_at(2))
    assert os.listdir(tmp_path) == ["step-00000001"]


def test_foreign_files_stay(rt, tmp_path):
    foreign = [
        "notes",
        "step-1/a",
        "step-00000001/metrics.csv",
        "step-00000000/manifest.json",
        "step-00000003",
    ]
    for name in foreign:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    save_steps(rt, tmp_path, [1, 2, 4], keep=1)
    left = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if file.is_file()}
    assert {name for name in left if not name.startswith("step-00000004")} == set(foreign)


def test_it_falls_back_with_a_warning(rt, tmp_path):
    manager = save_steps(rt, tmp_path, [1, 2, 3, 4, 5])
    (manager.path(5) / "manifest.json").unlink()
    (manager.path(4) / "manifest.json").write_text("{")
    data_files(manager.path(3))[0].unlink()
    file = damage(manager, 2)
    with pytest.warns(RuntimeWarning) as caught:
        step, state = manager.restore(state_at(0))
    assert step == 1
    assert_at(state, 1)
    causes = ["manifest.json is missing", "not a valid manifest", "safetensors is missing", str(file)]
    assert all(cause in str(warning.message) for cause, warning in zip(causes, caught, strict=True))
    assert {warning.filename for warning in caught} == {__file__}


def test_nothing_is_half_loaded_when_all_are_damaged(rt, tmp_path):
    manager, like = save_steps(rt, tmp_path, [1]), state_at(7)
    file = damage(manager, 1)
    with pytest.raises(CheckpointError, match=f"No checkpoint in .* is intact. {file}"):
        manager.restore(like)
    with pytest.raises(CheckpointError, match=f"^{file}"):
        manager.restore(like, step=1)
    assert_at(like, 7)


def test_a_state_that_does_not_fit_is_no_reason_to_fall_back(rt, tmp_path):
    manager = save_steps(rt, tmp_path, [1])
    manager.save(2, {"renamed": state_at(2)})
    with pytest.raises(CheckpointError, match="renamed"):
        manager.restore(state_at(0))
    assert_at(manager.restore(state_at(0), rename={"renamed": ""})[1], 2)


def test_a_damaged_checkpoint_does_not_take_the_place_of_a_good_one(rt, tmp_path):
    damage(save_steps(rt, tmp_path, [1, 3]), 3)
    with Manager(rt, tmp_path, keep=2) as manager:
        with pytest.warns(RuntimeWarning):
            manager.restore(state_at(0))
        for step, kept in [(2, [1, 2, 3]), (4, [2, 3, 4]), (5, [4, 5])]:
            manager.save(step, state_at(step))
            assert manager.steps() == kept


def test_a_run_cannot_start_again_below_its_checkpoints(rt, tmp_path):
    used = save_steps(rt, tmp_path, [5, 10])
    for manager in (used, Manager(rt, tmp_path, every=5, keep=1)):
        with manager, pytest.raises(CheckpointError, match=r"at step 1, but .*step-00000010 exists"):
            manager.maybe_save(1, state_at(1))
    assert used.steps() == [5, 10]


def test_a_background_failure_reaches_the_loop_and_prunes_nothing(rt, tmp_path, monkeypatch):
    save_steps(rt, tmp_path, [1])
    go = threading.Event()

    def fail(*_):
        go.wait(30)
        raise CheckpointError("No space left")

    with Manager(rt, tmp_path, every=1000, keep=1, asynchronous=True) as manager:
        with monkeypatch.context() as patch:
            patch.setattr(saving, "write_files", fail)
            manager.maybe_save(1000, state_at(1000))
            go.set()
            for thread in threading.enumerate():
                if thread.name == "distcore-checkpoint":
                    thread.join()
        with pytest.raises(CheckpointError, match="No space left"):
            manager.maybe_save(1001, state_at(1001))
        assert manager.steps() == [1]
        manager.finish(1001, state_at(1001))
    assert not manager.path(1000).exists()
    assert manager.steps() == [1001]


@pytest.mark.parametrize("options", [{"every": 0}, {"keep": 0}, {"every": 2.5}, {"keep": True}])
def test_bad_settings_are_refused(rt, tmp_path, options):
    with pytest.raises(ArgumentError, match="Give a whole number from 1"):
        Manager(rt, tmp_path, **options)


@contextlib.contextmanager
def own_handler():
    calls = []

    def handler(*_):
        calls.append(1)

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        yield calls
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)


@BOTH_WAYS
@pytest.mark.parametrize(("signalled", "kept"), [(3, [2, 3]), (4, [2, 4]), (None, [2, 4])])
def test_sigterm_saves_then_exits(rt, tmp_path, asynchronous, signalled, kept):
    def train():
        with Manager(rt, tmp_path, every=2, asynchronous=asynchronous) as manager:
            for step in range(1, 6):
                if step == signalled:
                    signal.raise_signal(signal.SIGTERM)
                manager.maybe_save(step, state_at(step))
            signal.raise_signal(signal.SIGTERM)

    with own_handler() as calls, pytest.raises(SystemExit, match="143"):
        train()
    assert (Manager(rt, tmp_path).steps(), calls) == (kept, [1])
    assert not (tmp_path / "distcore-finished.json").exists()


def test_a_forked_worker_still_dies_of_sigterm(rt, tmp_path):
    with Manager(rt, tmp_path) as manager, warnings.catch_warnings():
        manager.maybe_save(1, {})
        warnings.simplefilter("ignore")  # About threads that other tests have left.
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM


def test_sigterm_can_be_left_alone(rt, tmp_path):
    with own_handler() as calls, Manager(rt, tmp_path, save_on_sigterm=False) as manager:
        manager.maybe_save(1, {})
        signal.raise_signal(signal.SIGTERM)
        assert (calls, manager.maybe_save(2, {})) == ([1], False)


def test_a_job_that_is_stopped_resumes_where_it_was(rt, tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    command = [sys.executable, "-m", "distcore", "run", "-n", "1", "train.py", "run", "100000", "10000"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        job.stdout.readline()
        job.terminate()
        job.communicate(timeout=60)
    step, state = Manager(rt, tmp_path / "run").restore({"w": np.zeros(3)})
    assert job.returncode == 143
    assert state["w"].tolist() == [step] * 3 != [0] * 3


def test_an_evaluator_follows_another_process(rt, tmp_path):
    with subprocess.Popen([sys.executable, "-c", TRAINER, tmp_path, "10", "35"], stdout=subprocess.DEVNULL):
        seen = [
            (step, state["w"][0])
            for step, state in Manager(rt, tmp_path).follow({"w": np.zeros(3)}, timeout=60)
        ]
    assert seen == [(10, 10), (20, 20), (30, 30), (35, 35)]


def test_following_can_skip(rt, tmp_path):
    manager = save_steps(rt, tmp_path, [0, 1, 2])
    manager.finish(3, state_at(3))
    for options, steps in [({}, [0, 1, 2, 3]), ({"after": 1}, [2, 3]), ({"latest_only": True}, [3])]:
        assert [state["step"] for _, state in manager.follow(state_at(9), **options)] == steps


def test_following_copes_with_pruning_between_and_during_loads(rt, tmp_path, monkeypatch):
    trainer, load = save_steps(rt, tmp_path, [1, 2], keep=2), api.load
    following = Manager(rt, tmp_path).follow(state_at(0))
    assert next(following)[0] == 1
    trainer.save(3, state_at(3))
    trainer.save(4, state_at(4))

    def pruned_under(*arguments, **options):
        monkeypatch.setattr(api, "load", load)
        trainer.finish(5, state_at(5))
        return load(*arguments, **options)

    monkeypatch.setattr(api, "load", pruned_under)
    assert [(step, state["step"]) for step, state in following] == [(4, 4), (5, 5)]


def test_following_passes_over_damage_until_the_step_is_saved_again(rt, tmp_path):
    trainer = save_steps(rt, tmp_path, [1, 2, 3])
    damage(trainer, 1)
    damage(trainer, 3)
    following = Manager(rt, tmp_path).follow(state_at(0))
    with pytest.warns(RuntimeWarning, match="step 1"):
        assert next(following)[0] == 2
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda *_: trainer.save(3, state_at(3))
        assert_at(next(following)[1], 3)


def test_a_resumed_run_is_no_longer_finished_and_following_times_out(rt, tmp_path):
    Manager(rt, tmp_path).finish(1, state_at(1))
    save_steps(rt, tmp_path, [2])
    with pytest.raises(CommunicationTimeoutError, match="No new checkpoint came"):
        list(Manager(rt, tmp_path).follow(state_at(0), timeout=0.05))


def varied_state(rt, axes=("data", None)):
    table = rt.shard(np.arange(35.0).reshape(5, 7), dc.ShardingSpec(rt.mesh(data=-1), axes))
    tied, plain = np.array([np.nan, 1]), [(1, b"x"), {"b": math.nan, "a": {2}}, {2: 0, 1: np.float32(1)}]
    rest = {"none": np.zeros((0, 2)), "scalar": np.float32(2), "random": np.random.default_rng(0)}
    return {"table": table, "model": {"a": tied, "b": tied}, "plain": plain, "best": 1.0} | rest


@BOTH_WAYS
@pytest.mark.parametrize("options", [None, {}, {"rename": {"best": "least"}}])
def test_finishing_writes_nothing_if_only_generators_have_moved_on(rt, tmp_path, asynchronous, options):
    with Manager(rt, tmp_path, every=2, asynchronous=asynchronous) as manager:
        manager.maybe_save(2, state := varied_state(rt))
        manager.wait()
        before = data_files(manager.path(2))
        if options is not None:
            state = varied_state(rt, (None, "data"))
            state["least" if options else "best"] = state.pop("best")
            manager.restore(state, **options)
        state["random"].random()
        manager.finish(2, state)
        manager.finish(2, {"table": state["table"]})
    assert data_files(manager.path(2)) == before


@pytest.mark.parametrize("options", [None, {}, {"cast": True}])
@pytest.mark.parametrize("key", ["table", "best", "new"])
def test_finishing_saves_a_later_change_or_says_what_that_would_lose(rt, tmp_path, options, key):
    with Manager(rt, tmp_path) as manager:
        manager.save(2, state := varied_state(rt))
        if options is not None:
            manager.restore(state, **options)
        expected = np.arange(35.0).reshape(5, 7) if key == "table" else np.array(0.5)
        expected.flat[-1] = 0.5
        spec = dc.ShardingSpec(rt.mesh(data=-1), ("data", None))
        state[key] = rt.shard(expected, spec) if key == "table" else 0.5
        with pytest.raises(CheckpointError, match=r"would lose.*model\.b.*finish\(3, state\)"):
            manager.finish(2, state | {"model": {"a": state["model"]["a"]}})
        assert "model.b" in dc.checkpoint.read(tmp_path)
        manager.finish(2, state)
    np.testing.assert_equal(dc.checkpoint.read(tmp_path)[key], expected)


def test_finishing_replaces_a_step_that_has_been_damaged(rt, tmp_path):
    with Manager(rt, tmp_path) as manager:
        manager.save(1, state_at(1))
        damage(manager, 1)
        manager.finish(1, state_at(1))
        assert_at(manager.restore(state_at(0))[1], 1)


@pytest.mark.parametrize(("last", "expected"), [(2, []), (7, [(2, 7)])])
def test_an_evaluator_gets_the_last_step_again_only_if_it_has_changed(rt, tmp_path, last, expected):
    trainer = save_steps(rt, tmp_path, [2])
    following = Manager(rt, tmp_path).follow(state_at(0))
    assert next(following)[0] == 2
    trainer.finish(2, state_at(last))
    assert [(step, state["step"]) for step, state in following] == expected
