"""Keeping JAX from seeing that its coordination service has gone.

The service lives in rank 0, and JAX aborts a process the moment it loses it: before the process can say why,
or save its work, and even if rank 0 has merely finished. So the other ranks reach it through a relay whose
near end never closes. Little passes once the job has started, and distcore's watchdog does the watching.
"""

import contextlib
import selectors
import socket
import threading
import time

from distcore.cluster import Address

_DIAL_SECONDS = 60.0


def relay_to(service: Address) -> Address:
    """Wait for the service to listen, and return an address that leads one caller to it."""
    far = _dial(service)
    listener = socket.create_server(("127.0.0.1", 0))
    address = Address(*listener.getsockname())
    threading.Thread(target=_serve, args=(listener, far), name="distcore-jax-relay", daemon=True).start()
    return address


def _dial(service: Address) -> socket.socket:
    deadline = time.monotonic() + _DIAL_SECONDS
    while True:
        try:
            far = socket.create_connection((service.host, service.port), _DIAL_SECONDS)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
        else:
            if far.getsockname() != far.getpeername():  # A closed local port can connect a socket to itself.
                return far
            far.close()
        time.sleep(0.01)


def _serve(listener: socket.socket, far: socket.socket) -> None:
    with listener:
        near, _ = listener.accept()
    with near:
        with far, selectors.PollSelector() as selector, contextlib.suppress(OSError):
            for source, target in ((near, far), (far, near)):
                source.settimeout(None)
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(source, selectors.EVENT_READ, (source, target))
            while all(_pass_on(*key.data) for key, _ in selector.select()):
                pass
        with contextlib.suppress(OSError):
            while near.recv(1 << 16):
                pass


def _pass_on(source: socket.socket, target: socket.socket) -> bool:
    target.sendall(data := source.recv(1 << 16))
    return bool(data)
