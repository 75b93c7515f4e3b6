from pathlib import Path

from distcore.cluster.address import listen_at, several_free


def test_free_ports_differ_and_are_not_among_those_that_the_system_hands_out():
    lowest, highest = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    addresses = several_free(50)
    assert len(set(addresses)) == 50
    assert lowest < 20000 or not any(lowest <= address.port <= highest for address in addresses)
    listen_at(addresses[0]).close()
