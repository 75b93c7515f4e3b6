"""The example under other launchers and on several hosts."""

import pytest
from check_jobs import checks_test
from example_runs import EXAMPLES
from launcher_runs import (
    HOST_CHECKS,
    JobOnHosts,
    check_hosts,
    check_launcher,
    check_matches_one_process,
    example,
    torchrun,
)
from network_hosts import PORT, address_of, network_hosts

from distcore.cluster import Address
from distcore.testing import PROCESS_SUITE


@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_another_launcher_matches_one_process(launcher):
    check_launcher("torch", launcher)


def test_two_hosts_match_one_process():
    check_hosts("torch", 6)


@pytest.mark.full
def test_two_hosts_match_one_process_under_a_plan():
    check_hosts("torch", 4, "--plan", "plans/hybrid.toml")


@pytest.mark.full
def test_torchrun_on_two_hosts_matches_one_process():
    start = torchrun(Address(address_of(0), PORT), "--nnodes=2", "--nproc-per-node=2")
    commands = [
        [*start, f"--node-rank={host}", f"--local-addr={address_of(host)}", *example("torch")]
        for host in range(2)
    ]
    with network_hosts(2) as hosts:
        endings = hosts.run(commands, cwd=EXAMPLES)
    assert [ending.code for ending in endings] == [0, 0], endings
    check_matches_one_process("torch", "".join(ending.stdout for ending in endings))


ON_HOSTS = [HOST_CHECKS, *PROCESS_SUITE]
test_across_hosts = checks_test(JobOnHosts("torch", ON_HOSTS, 3), JobOnHosts("torch", [], 4, full=ON_HOSTS))
