"""The example under another launcher and on several hosts. The interop tests have torchrun."""

import pytest
from launcher_runs import check_conformance_on_hosts, check_hosts, check_launcher

from distcore.testing import PROCESS_SUITE


def test_mpiexec_matches_one_process():
    check_launcher("jax", "mpiexec")


def test_two_hosts_match_one_process():
    check_hosts("jax", 4)


@pytest.mark.full
def test_two_hosts_match_one_process_under_a_plan_over_ipv6():
    check_hosts("jax", 6, "--plan", "plans/hybrid.toml")


@pytest.mark.full
@pytest.mark.parametrize("processes", [[2, 2], [2, 1]], ids=str)
def test_collectives_conform_across_hosts(processes):
    check_conformance_on_hosts("jax", processes, PROCESS_SUITE[-1:], tracer="jax:jit")
