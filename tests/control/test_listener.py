"""Who gets through to a listener of distcore's. Every socket here is one that the test has opened."""

import contextlib
import random
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from distcore.cluster import Address
from distcore.cluster.address import listen_at
from distcore.control.connection import Connection
from distcore.control.listener import MAX_UNAUTHENTICATED, Endpoint, connect, listen
from distcore.errors import CommunicationError

TOKEN = "correct horse battery staple"


def soon():
    return time.monotonic() + 30


@pytest.fixture
def stack():
    with contextlib.ExitStack() as resources:
        yield resources


@pytest.fixture
def pool(stack):
    return stack.enter_context(ThreadPoolExecutor(2))


@pytest.fixture
def endpoint():
    return Endpoint(Address.free(), "test", TOKEN)


@pytest.fixture
def listener(endpoint, stack):
    return stack.enter_context(contextlib.closing(listen(endpoint, soon())))


def open_plain(stack, endpoint):
    return Connection(
        stack.enter_context(socket.create_connection((endpoint.place.host, endpoint.place.port)))
    )


def admits(listener, endpoint, pool):
    calling = pool.submit(connect, endpoint, "hello", soon())
    connection, greeting = listener.accept(soon())
    connection.close()
    calling.result().close()
    return greeting == "hello"


def serve_until(listener, future):
    while not future.done():
        assert listener.accept(time.monotonic() + 0.01) is None
    return future.result()


@pytest.mark.parametrize("place", ["127.0.0.1", "::1", "localhost", None])
def test_a_caller_with_the_token_is_admitted(place, pool):
    where = Address(place, Address.free().port) if place else f"distcore-test-{secrets.token_hex(8)}"
    endpoint = Endpoint(where, "test", TOKEN)
    with contextlib.closing(listen(endpoint, soon())) as listener:
        assert admits(listener, endpoint, pool)


@pytest.mark.parametrize("change", [{"token": "other"}, {"token": ""}, {"purpose": "other"}])
def test_another_job_is_refused_and_counted(listener, endpoint, pool, change):
    with pytest.raises(CommunicationError, match="another job, or has another token"):
        serve_until(listener, pool.submit(connect, attrs.evolve(endpoint, **change), None, soon()))
    assert (listener.refused, admits(listener, endpoint, pool)) == (1, True)


def test_the_token_does_not_travel_and_an_answer_works_only_once(listener, endpoint, pool, stack):
    relay = stack.enter_context(listen_at(Address.free()))
    calling = pool.submit(
        connect, attrs.evolve(endpoint, place=Address(*relay.getsockname())), "hello", soon()
    )
    caller, callee = Connection(stack.enter_context(relay.accept()[0])), open_plain(stack, endpoint)
    admitting, said = pool.submit(listener.accept, soon()), []
    for source, destination in [(callee, caller), (caller, callee), (callee, caller)]:
        said.append(source.receive(soon()))
        destination.send(said[-1], 30)
    calling.result().close()
    admitting.result()[0].close()
    assert not any(form in str(said) for form in (TOKEN, TOKEN.encode().hex()))

    again = open_plain(stack, endpoint)
    again.send(said[1], 30)
    assert (
        serve_until(listener, pool.submit(lambda: [again.receive(soon()), again.receive(soon())]))[1] is None
    )


def test_silent_callers_hold_nobody_up(listener, endpoint, pool, stack):
    for _ in range(MAX_UNAUTHENTICATED + 20):
        open_plain(stack, endpoint).socket.sendall(b"\0\0")
    assert admits(listener, endpoint, pool)


def test_junk_is_dropped(listener, endpoint, pool, stack):
    rng = random.Random(0)
    for value in [
        None,
        3,
        "abc",
        [],
        [1, 2, 3],
        [{}, [], "é"],
        {"a": 1, "b": 2, "c": 3},
        ["x" * 5000, 1, ""],
    ]:
        open_plain(stack, endpoint).send(value, 30)
    for _ in range(50):
        size = rng.randrange(40)
        open_plain(stack, endpoint).socket.sendall(rng.choice([b"", size.to_bytes(4)]) + rng.randbytes(size))
    assert admits(listener, endpoint, pool)


@pytest.mark.parametrize(
    ("opening", "error", "message"),
    [(b"220 ready\r\n", CommunicationError, "Another program"), (b"", TimeoutError, "does not greet")],
)
def test_a_caller_says_nothing_to_another_program(endpoint, pool, stack, opening, error, message):
    server = stack.enter_context(listen_at(endpoint.place))
    calling = pool.submit(connect, endpoint, None, time.monotonic() + (30 if opening else 0.3))
    connection = stack.enter_context(server.accept()[0])
    connection.sendall(opening)
    with pytest.raises(error, match=message):
        calling.result()
    with contextlib.suppress(ConnectionResetError):
        assert connection.recv(1) == b""


def test_a_listener_without_the_token_is_not_trusted(endpoint, pool, stack):
    server = stack.enter_context(listen_at(endpoint.place))
    calling = pool.submit(connect, endpoint, None, soon())
    connection = Connection(stack.enter_context(server.accept()[0]))
    connection.send(["distcore 2", "0" * 32], 30)
    connection.send(connection.receive(soon())[2], 30)
    with pytest.raises(CommunicationError, match="another job"):
        calling.result()


def test_a_message_may_arrive_in_pieces(stack):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    connection = Connection(ours)
    for byte in b"\0\0\0\3[7":
        theirs.send(bytes([byte]))
        with pytest.raises(TimeoutError):
            connection.receive()
    theirs.send(b"]\0\0\0\1" + b"8")
    assert (connection.receive(), connection.receive()) == ([7], 8)
