"""This machine's network interfaces, and choosing the address on which a process serves."""

import ctypes
import ipaddress
import os
import socket
import sys

from distcore.cluster import environment as env
from distcore.cluster.address import Address
from distcore.errors import ClusterError, offer

_IFF_UP = 1
# Where the address lies in a sockaddr_in and a sockaddr_in6, and its size.
_ADDRESS_BYTES = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}


class _Entry(ctypes.Structure):
    """The start of C's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def listing() -> dict[str, list[str]]:
    """Return the addresses of each interface that is up, without IPv6's link-local ones."""
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    found: dict[str, list[str]] = {}
    if libc.getifaddrs(ctypes.byref(first)):
        return found
    try:
        pointer = first.value
        while pointer:
            entry = _Entry.from_address(pointer)
            if entry.address and entry.flags & _IFF_UP and (address := _read_address(entry.address)):
                found.setdefault(os.fsdecode(entry.name), []).append(address)
            pointer = entry.next
    finally:
        libc.freeifaddrs(first)
    return found


def _read_address(pointer: int) -> str | None:
    head = ctypes.string_at(pointer, 2)
    family = int.from_bytes(head, sys.byteorder) if sys.platform == "linux" else head[1]
    for known, (offset, size) in _ADDRESS_BYTES.items():
        if family == known:
            address = ipaddress.ip_address(ctypes.string_at(pointer + offset, size))
            return None if address.version == 6 and address.is_link_local else str(address)
    return None


def is_loopback(address: str) -> bool:
    """Whether only this machine can reach a numeric address."""
    return ipaddress.ip_address(address).is_loopback


def is_own(address: str) -> bool:
    """Whether a process here can listen on a numeric address."""
    try:
        Address.free(address)
    except OSError:
        return False
    return True


def name_of(address: str) -> str | None:
    """Return the name of the interface that has a numeric address, if any has."""
    wanted = ipaddress.ip_address(address)
    for name, addresses in listing().items():
        for own in map(ipaddress.ip_address, addresses):
            if own == wanted or (own.is_loopback and wanted.is_loopback):
                return name
    return None


def addresses_of(interface: str) -> list[str]:
    """Return the addresses that the user's choice stands for: an interface's name, or one address."""
    found = listing()
    if interface in found:
        return found[interface]
    everything = [address for addresses in found.values() for address in addresses]
    try:
        if (address := str(ipaddress.ip_address(interface))) in everything:
            return [address]
    except ValueError:
        pass
    raise ClusterError(
        f"The interface {interface[:80]!r} (from --interface or {env.INTERFACE}) is not one of this "
        f"machine's that is up and has an address. {offer(interface, [*found, *everything])}"
    )


def choose(interface: str | None, route: str) -> str:
    """Return the address to serve on, given the one by which this machine reaches the coordinator."""
    if not interface:
        return route
    # Ranks must share an IP version, and the coordinator's is the one that they have in common.
    return min(addresses_of(interface), key=lambda own: (own != route, (":" in own) != (":" in route)))


def direct_nccl(address: str) -> None:
    """Keep NCCL on the interface of an address, if that is loopback or the user's choice.

    Otherwise NCCL is the better judge of which network is fastest.
    """
    if (is_loopback(address) or os.environ.get(env.INTERFACE)) and (name := name_of(address)):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        os.environ.setdefault("NCCL_SOCKET_FAMILY", "AF_INET6" if ":" in address else "AF_INET")
