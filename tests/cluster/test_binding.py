"""A native library that would listen on one loopback address, and is held to another."""

import ctypes
import shutil
import socket
import subprocess
import types

import pytest

from distcore.cluster import Address
from distcore.cluster.binding import listening_only_at
from distcore.errors import BackendError

ASKED_FOR = "127.0.0.2"
SOURCE = "int listen(int, int); int serve(int socket) { return listen(socket, 4); }"


@pytest.fixture(scope="module", params=["now", "lazy"])
def package(request, tmp_path_factory):
    """With `now`, the library's table of functions is read-only."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp(request.param)
    options = ["-shared", "-fPIC", "-fplt", f"-Wl,-z,relro,-z,{request.param}", "-o", folder / "server.so"]
    subprocess.run(["cc", *options, "-xc", "-"], input=SOURCE, text=True, check=True, timeout=120)
    serve = ctypes.CDLL(str(folder / "server.so")).serve
    return types.SimpleNamespace(__name__="server", __file__=folder / "__init__.py", serve=serve)


@pytest.fixture
def bound():
    with socket.socket() as server:
        server.bind((ASKED_FOR, Address.free().port))
        yield server


def answers(host, port):
    with socket.socket() as caller:
        return caller.connect_ex((host, port)) == 0


def test_the_socket_has_the_address_by_the_time_that_it_listens(package, bound):
    port = bound.getsockname()[1]
    bound.setblocking(False)
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listening_only_at(Address("127.0.0.1", port), package):
        assert package.serve(bound.fileno()) == 0
        with pytest.raises(BlockingIOError):
            bound.accept()
        assert (answers(ASKED_FOR, port), answers("127.0.0.1", port)) == (False, True)
    assert bound.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_server_that_takes_another_port_is_an_error(package, bound):
    other = Address("127.0.0.1", bound.getsockname()[1] + 1)
    with pytest.raises(BackendError, match="could not keep server from"), listening_only_at(other, package):
        assert package.serve(bound.fileno()) == 0
    assert bound.getsockname()[0] == ASKED_FOR


def test_nothing_listens_if_the_address_is_taken_and_the_library_is_restored(package, bound):
    address = Address("127.0.0.1", bound.getsockname()[1])
    with socket.create_server((address.host, address.port)):
        with pytest.raises(BackendError, match="in use"), listening_only_at(address, package):
            assert package.serve(bound.fileno()) == -1
        assert not answers(ASKED_FOR, address.port)
        with socket.socket() as later:
            later.bind((ASKED_FOR, address.port))
            assert package.serve(later.fileno()) == 0
            assert answers(ASKED_FOR, address.port)


def test_a_package_that_cannot_be_held_does_not_start(tmp_path):
    package = types.SimpleNamespace(__name__="server", __file__=tmp_path / "__init__.py")
    with pytest.raises(BackendError, match="cannot find where"), listening_only_at(Address.free(), package):
        pytest.fail("it started")
