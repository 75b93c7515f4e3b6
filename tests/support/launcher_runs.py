"""Training each framework's example under other launchers and on several hosts."""

import re
import sys
from pathlib import Path

import attrs
import pytest
from check_jobs import SUPPORT, Job, checks_test
from example_runs import EXAMPLES, losses
from launching import output_of
from network_hosts import address_of, network_hosts

from distcore.cluster import Address
from distcore.testing import PROCESS_SUITE

HOST_CHECKS = SUPPORT / "host_checks.py"
BIN = Path(sys.executable).parent


def torchrun(master, *options):
    return [BIN / "torchrun", f"--master-addr={master.host}", f"--master-port={master.port}", *options]


def on_this_host(launcher, processes):
    """Return what goes in front of a script. Left to themselves, both launchers look up the host's name."""
    if launcher == "torchrun":
        return torchrun(Address.free(), "--local-addr=127.0.0.1", f"--nproc-per-node={processes}")
    loopback = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    return [BIN / "mpiexec", *loopback, "-n", str(processes), sys.executable]


def example(backend, *options):
    return [f"train_{backend}.py", "--steps", "30", *options]


def check_matches_one_process(backend, output):
    """Ranks that each took themselves for a whole job would match too, but would all print."""
    (final,) = re.findall(r"final loss: (\S+)", output)
    assert float(final) == pytest.approx(losses(backend, 1)[1], rel=1e-4)


def check_launcher(backend, launcher):
    output = output_of(*on_this_host(launcher, 2), *example(backend), cwd=EXAMPLES)
    check_matches_one_process(backend, output)


def check_hosts(backend, version, *options):
    """Train on two hosts of two processes, which meet on one network and are told to work on the other."""
    with network_hosts(2) as hosts:
        for host in range(2):
            hosts.shell(host, f"ip -{6 if version == 4 else 4} address flush dev net1")
        endings = hosts.distcore_run(
            "--interface=net1", *example(backend, *options), processes=2, version=version, cwd=EXAMPLES
        )
    assert [ending.code for ending in endings] == [0, 0], endings
    check_matches_one_process(backend, "".join(ending.stdout for ending in endings))
    meeting, *chosen = (address_of(host, network, version) for host, network in [(0, 0), (0, 1), (1, 1)])
    # JAX's relay listens on loopback until its own process has called, so a sample sees it only by chance.
    relay = {"127.0.0.1"} if backend == "jax" else set()
    assert hosts.listeners - {meeting, chosen[0], *relay} == {chosen[1]}, hosts.listeners


@attrs.define(eq=False)
class JobOnHosts(Job):
    """A job with two processes on one host, and the rest on another."""

    def _run_checks(self, *arguments, processes, **options):
        with network_hosts(2) as hosts:
            return hosts.run_checks(*arguments, processes=[2, processes - 2], **options)


def launcher_tests(backend, tracer):
    """Return the tests of a framework that has no launcher of its own. The interop tests have torchrun."""
    files = [HOST_CHECKS, PROCESS_SUITE[-1]]

    class TestLaunchers:
        @pytest.mark.full
        def test_mpiexec_matches_one_process(self):
            check_launcher(backend, "mpiexec")

        def test_two_hosts_match_one_process(self):
            check_hosts(backend, 4)

        @pytest.mark.full
        def test_two_hosts_match_one_process_under_a_plan_over_ipv6(self):
            check_hosts(backend, 6, "--plan", "plans/hybrid.toml")

        test_across_hosts = staticmethod(
            checks_test(*(JobOnHosts(backend, [], n, tracer=tracer, full=files) for n in (3, 4)))
        )

    return TestLaunchers
