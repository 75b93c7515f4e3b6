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


OWN_GROUP = """
import os, torch, torch.distributed as dist, distcore as dc
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
with dc.init("torch") as rt:
    print(int(total), rt.all_reduce(rt.rank + 1), os.environ["GROUP_RANK"], os.environ["GLOO_SOCKET_IFNAME"])
dist.destroy_process_group()
"""

ACCELERATE_LAST = """
import torch, distcore as dc
with dc.init("torch") as rt:
    from accelerate import Accelerator
    print(len(list(Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(6))))))
"""

ACCELERATE_FIRST = """
import accelerate, distcore as dc
print(accelerate.PartialState(cpu=True).num_processes)
dc.init("torch")
"""


def run_on_two_hosts(folder, program):
    """The store of PyTorch's own group listens on every address, so these jobs stay in namespaces."""
    (script := folder / "job.py").write_text(program)
    with network_hosts(2) as hosts:
        return hosts.distcore_run("--cpu", "--interface=net1", script, processes=1, timeout=120)


def test_a_program_makes_its_own_group_before_init(tmp_path):
    endings = run_on_two_hosts(tmp_path, OWN_GROUP)
    assert [ending.stdout for ending in endings] == ["[0] 3 3 0 net1\n", "[1] 3 3 1 net1\n"], endings


def test_after_init_accelerate_leaves_the_data_whole(tmp_path):
    pytest.importorskip("accelerate")
    endings = run_on_two_hosts(tmp_path, ACCELERATE_LAST)
    assert [ending.stdout for ending in endings] == ["[0] 6\n", "[1] 6\n"], endings


@pytest.mark.full
def test_before_init_accelerate_sees_the_job_and_init_refuses(tmp_path):
    pytest.importorskip("accelerate")
    first, _ = run_on_two_hosts(tmp_path, ACCELERATE_FIRST)
    assert (first.code, first.stdout) == (1, "[0] 2\n"), str(first)
    assert "Call dc.init before making an Accelerator" in first.stderr
