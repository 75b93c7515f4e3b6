"""The failure detector, on loopback connections that the test has opened."""

import contextlib
import socket
import time

import pytest

from distcore.cluster.address import Address, listen_at
from distcore.control import monitor
from distcore.control.connection import Connection
from distcore.control.monitor import Monitor

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def pair():
    """Two monitors, and a list of what each has received or lost."""
    with contextlib.ExitStack() as stack, listen_at(Address.free()) as server:
        ends = []
        for stream in (socket.create_connection(server.getsockname()), server.accept()[0]):
            events = []
            end = Monitor(*[lambda _, event, events=events: events.append(event)] * 2, probe_hosts=True)
            end.add(0, Connection(stream))
            stack.callback(end.close)
            ends += [end, events]
        yield ends


def test_messages_come_before_the_loss_of_their_sender(pair):
    ours, events, theirs, _ = pair
    theirs.send([0], "last")
    theirs.close()
    while ours.connections:
        ours.poll(1)
    assert [events[0], type(events[1])] == ["last", ConnectionError]


def test_a_peer_is_lost_when_its_heartbeats_stop(pair):
    ours, events, theirs, _ = pair
    ours.require_heartbeats(1.0)
    for _ in range(25):
        time.sleep(0.1)
        theirs.send_heartbeat(0.0)
        ours.poll(1)
    assert events == []
    while ours.connections:
        ours.poll(1)
    assert list(map(type, events)) == [TimeoutError]


def test_a_paused_peer_neither_blocks_the_sender_nor_looks_like_a_silent_host(pair, monkeypatch):
    ours, lost, theirs, received = pair
    monkeypatch.setattr(monitor, "HOST_SILENCE_SECONDS", 1.0)
    messages = ["x" * (20 << 20), "end"]
    assert [ours.send([0], message) for message in messages] == [[0], [0]]
    end = time.monotonic() + 4  # By then the kernel's probes of the full window are seconds apart.
    while time.monotonic() < end:
        ours.poll(0.1)
    assert lost == []
    monkeypatch.undo()
    while len(received) < 2:
        ours.poll()
        theirs.poll(0.01)
    assert received == messages
