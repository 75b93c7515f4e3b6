"""The control channel of an asynchronous job, over real sockets, with a thread for each task."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from launching import run

import distcore as dc
from distcore.control.listener import Endpoint
from distcore.ps.channel import ControlChannel
from distcore.ps.coordinator import FINISH

pytestmark = pytest.mark.timeout(120)


@contextlib.contextmanager
def channels(timeout=60.0, workers=3, asleep=()):
    """Yield two servers, the workers, and a function that has some tasks do something at once."""
    endpoint = Endpoint(dc.Address.free(), "test")
    with ThreadPoolExecutor(2 + workers) as pool:
        tasks = list(
            pool.map(lambda number: ControlChannel(endpoint, number, 2, workers, timeout), range(2 + workers))
        )
        for task in tasks:
            if task.number not in asleep:
                task.watch()
        try:
            yield tasks[:2], tasks[2:], lambda action, some: list(pool.map(action, some))
        finally:
            for task in reversed(tasks):
                task.close()


def drawn(worker, start=5, stop=200):
    return list(iter(lambda: worker.next_step(start, stop), None))


def test_workers_meet_draw_every_step_once_and_dismiss_the_servers():
    with channels() as (servers, workers, each):
        for _ in range(2):
            assert each(lambda worker: worker.gather("steps", worker.number), workers) == [[2, 3, 4]] * 3
            assert sorted(step for steps in each(drawn, workers) for step in steps) == list(range(5, 200))
        each(ControlChannel.dismiss, workers)
        each(ControlChannel.wait_for_dismissal, servers)


def test_the_loop_ends_only_once_the_last_step_is_done_or_given_up():
    with channels(workers=2) as (_, (slow, fast), _):
        assert slow.next_step(0, 3) == 0
        waiting = threading.Thread(target=drawn, args=(fast, 0, 3))
        waiting.start()
        waiting.join(0.3)
        assert waiting.is_alive()
        slow.leave_loop()
        waiting.join()


def test_a_worker_may_wait_to_finish_for_longer_than_the_timeout():
    with channels(timeout=2, workers=2) as (_, (early, late), _):
        waiting = threading.Thread(target=early.gather, args=(FINISH,))
        waiting.start()
        waiting.join(2.5)
        assert late.gather(FINISH) == [None, None]
        waiting.join()


@pytest.mark.parametrize(("number", "name"), [(0, "Server 0"), (1, "Server 1"), (3, "Worker 1")])
def test_all_learn_who_has_left(number, name):
    with channels() as (servers, workers, _):
        tasks = [*servers, *workers]
        tasks.pop(number).close()
        for task in tasks:
            with pytest.raises(dc.CommunicationError, match=f"{name} has left the job"):
                task.wait_for_dismissal()


def test_all_learn_who_is_silent():
    with channels(timeout=2, asleep=[4]) as (servers, workers, _):
        for task in (*servers, *workers[:2]):
            with pytest.raises(dc.CommunicationTimeoutError, match="Worker 2 did not answer within 2 s"):
                task.wait_for_dismissal()


def test_a_worker_that_never_comes_is_named():
    words = r"Worker 1 did not call rt\.distribute"
    with (
        channels(timeout=2, workers=2) as (_, workers, _),
        pytest.raises(dc.CommunicationTimeoutError, match=words),
    ):
        workers[0].gather("distribute")


def test_a_step_that_never_ends_is_named():
    with channels(timeout=2, workers=2) as (_, workers, _):
        workers[1].next_step(7, 9)
        with pytest.raises(dc.CommunicationTimeoutError, match="Worker 1 did not finish step 7"):
            drawn(workers[0], 7, 9)


def test_workers_in_different_calls_are_told_so():
    with (
        channels(workers=2) as (_, workers, each),
        pytest.raises(dc.CommunicationError, match="in the same order"),
    ):
        each(lambda worker: worker.gather(["steps", FINISH][worker.number % 2]), workers)


def test_a_task_that_never_joins_is_named():
    with pytest.raises(dc.CommunicationTimeoutError, match="Worker 0 is missing"):
        ControlChannel(Endpoint(dc.Address.free(), "test"), 0, 1, 1, 0.1)


STUCK = """
import threading, time
import distcore as dc
from distcore.control.listener import Endpoint
from distcore.ps.channel import ControlChannel

endpoint = Endpoint(dc.Address.free(), "test")
threading.Thread(target=lambda: ControlChannel(endpoint, 0, 1, 1, 2.0).close()).start()
ControlChannel(endpoint, 1, 1, 1, 2.0).watch()
time.sleep(100)
"""


def test_a_process_that_is_stuck_after_a_failure_is_ended():
    done = run(sys.executable, "-c", STUCK, timeout=60)
    assert done.code == 1
    assert "Server 0 has left the job" in done.stderr
