"""Running the examples with roles as a user does."""

import re

import numpy as np
import pytest
from example_runs import EXAMPLES
from launching import distcore_run, output_of
from network_hosts import address_of, network_hosts
from server_jobs import SERVERS

import distcore as dc

GUESSING = np.log(3)
"""The loss of an untrained model on the three spirals. Which step the evaluator sees first is chance."""


def run_cluster(cluster, script, *arguments):
    return output_of(*distcore_run("--cluster", cluster, script, *arguments), cwd=EXAMPLES)


def held_out_losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): held-out loss (\S+)", output)}


def steps_run(output):
    return [int(count) for count in re.findall(r"ran (\d+) steps", output)]


def example_test(backend, homes, slots_of):
    """`homes` lists each variable's server in the model's order, and `slots_of` finds a variable's slots."""

    def test(tmp_path):
        arguments = (f"roles_{backend}.py", tmp_path, "--steps", 200, "--save-every", 20)
        output = run_cluster("clusters/servers.toml", *arguments)
        losses = held_out_losses(output)
        assert losses[200] < 0.3 * GUESSING
        assert (len(steps_run(output)), sum(steps_run(output))) == (2, 200)
        found = dict(re.findall(r"(\S+) lives on (\S+)", output))
        variables = list(found)[: len(homes)]
        assert [found[path] for path in variables] == [SERVERS[home] for home in homes]
        for path in variables:
            assert [found[slot] for slot in slots_of(path)] == [found[path]] * 2

    return test


def restart_test(backend):
    @pytest.mark.full
    def test(tmp_path):
        """Adam's count shows that its state came back, and that it is the sum of both workers' steps."""
        cluster = tmp_path / "cluster.toml"
        cluster.write_text("[worker]\nreplicas = 2\n\n[ps]\nreplicas = 2\n")
        for steps in (30, 50):
            output = run_cluster(cluster, f"roles_{backend}.py", tmp_path / "run", "--steps", steps)
        assert sum(steps_run(output)) == 20
        saved = dc.checkpoint.read(tmp_path / "run" / "step-00000050")
        counts = [
            value for name, value in saved.items() if re.search(r"optimizer.*\b(step|iterations)\b", name)
        ]
        assert counts
        np.testing.assert_array_equal(counts, 50)

    return test


def synchronous_test(backend):
    def test(tmp_path):
        arguments = (f"roles_{backend}.py", tmp_path, "--steps", 150, "--save-every", 50)
        output = run_cluster("clusters/evaluated.toml", *arguments)
        losses = held_out_losses(output)
        assert list(losses)[-3:] == [50, 100, 150]
        assert losses[150] < 0.5 * GUESSING
        assert steps_run(output) == [150, 150]

    return test


def hosts_test(backend):
    @pytest.mark.full
    def test(tmp_path):
        """Each host has a server and a worker, which listen only on loopback and on the job's network."""
        arguments = ("--cluster", "clusters/servers.toml", f"roles_{backend}.py", tmp_path, "--steps", "200")
        with network_hosts(2) as hosts:
            endings = hosts.distcore_run(*arguments, cwd=EXAMPLES)
            assert [ending.code for ending in endings] == [0, 0], endings
            assert hosts.listeners <= {address_of(0), address_of(1), "127.0.0.1"}, hosts.listeners
        assert sum(sum(steps_run(ending.stdout)) for ending in endings) == 200
        losses = held_out_losses(endings[0].stdout)
        assert losses[200] < 0.3 * GUESSING

    return test
