"""What PyTorch does on a GPU and not on a CPU: side streams, and a backward pass on a thread of its own."""

import _thread
import contextlib
from concurrent.futures import Future
from unittest import mock

import torch

from distcore_torch.devices import SideStreams


class Stream:
    """Does its work at once, and remembers what no other stream has waited for yet."""

    device = None

    def __init__(self):
        self.pending = []
        """Functions that are called when the program's stream waits for this one."""

    def wait_stream(self, other):
        if self is MAIN:
            pending, other.pending = other.pending, []
            for check in pending:
                check()

    def record_event(self):
        return self, list(self.pending)

    def wait_event(self, event):
        stream, earlier = event
        for check in [each for each in stream.pending if each in earlier]:
            stream.pending.remove(check)
            check()


MAIN = Stream()
_entered = [MAIN]


def current_stream(device=None):
    return _entered[-1]


@contextlib.contextmanager
def _enter(stream):
    _entered.append(stream)
    try:
        yield
    finally:
        _entered.pop()


@contextlib.contextmanager
def side_streams():
    """Return a scope in which what distcore makes has side streams."""
    with (
        mock.patch.object(SideStreams, "__init__", lambda self, _: setattr(self, "_streams", [Stream()])),
        mock.patch.multiple(torch.cuda, current_stream=current_stream, stream=_enter),
    ):
        yield


def backward_elsewhere(loss):
    """Run a backward pass on a thread that `threading` did not start, and wait for it."""
    done = Future()

    def run():
        try:
            done.set_result(loss.backward())
        except BaseException as error:
            done.set_exception(error)

    _thread.start_new_thread(run, ())
    done.result(120)
