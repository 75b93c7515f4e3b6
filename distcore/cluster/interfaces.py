"""This machine's network interfaces, and choosing the address on which a process serves."""

import ipaddress
import os
import socket
from collections.abc import Mapping

from distcore.cluster import environment as env
from distcore.cluster.address import Address, family_of
from distcore.errors import ClusterError, offer


def listing() -> dict[str, list[str]]:
    """Return the addresses of each interface that is up, without IPv6's link-local ones."""
    import psutil  # type: ignore[import-untyped]

    up = {name for name, state in psutil.net_if_stats().items() if "up" in state.flags.split(",")}
    found: dict[str, list[str]] = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries if name.partition(":")[0] in up else ():  # An alias is named like eth0:1.
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(entry.address)
                if not (address.version == 6 and address.is_link_local):
                    found.setdefault(name, []).append(str(address))
    return found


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


def engine_variables(address: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep PyTorch's gloo, and NCCL, on the interface of an address.

    Unless that is loopback or the user's choice, NCCL is the better judge of which network is fastest.
    """
    name = name_of(address)
    variables = {"GLOO_SOCKET_IFNAME": name} if name else {}
    if name and (is_loopback(address) or environ.get(env.INTERFACE)):
        variables |= {"NCCL_SOCKET_IFNAME": f"={name}", "NCCL_SOCKET_FAMILY": family_of(address).name}
    return variables


def direct_nccl(address: str) -> None:
    """Set those variables in this process, unless the user has."""
    for name, value in engine_variables(address, os.environ).items():
        os.environ.setdefault(name, value)
