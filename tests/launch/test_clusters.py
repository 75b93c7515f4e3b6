"""`distcore run --cluster`."""

import json
import random
from pathlib import Path

import pytest

from distcore.cli import main
from distcore.cluster import Address, Cluster, JobSpec, gpus
from distcore.errors import ArgumentError, ClusterError
from distcore.launch import LocalJob
from distcore.launch.tasks import place

FULL = "[worker]\nreplicas = 2\n[ps]\nreplicas = 2\n[evaler]\nreplicas = 1\n"
ROLE = """
import json
described = json.loads(os.environ["DISTCORE_CLUSTER"])
JOB, TASK = described["job"], described["task"]
"""
REPORT = ROLE + "print(json.dumps({k: v for k, v in os.environ.items() if k.startswith('DISTCORE_')}))"


def write(text, name="cluster.toml"):
    Path(name).write_text(text)
    return name


def clusters(output):
    lines = (line.removeprefix("[").split("] ", 1) for line in output.decode().splitlines())
    return {label: Cluster.detect(json.loads(text)) for label, text in lines}


def test_every_task_starts_and_knows_where_the_others_are(jobs):
    result = jobs.run("--cluster", write(FULL), jobs.script(REPORT))
    found = clusters(result.stdout)
    assert {label: (cluster.job, cluster.task) for label, cluster in found.items()} == {
        "worker 0": ("trainer", 0),
        "worker 1": ("trainer", 1),
        "ps 0": ("ps", 0),
        "ps 1": ("ps", 1),
        "evaler 0": ("evaler", 0),
    }
    (addresses,) = {(c.coordinator, *c.worker.addresses, *c.ps.addresses) for c in found.values()}
    assert (len(set(addresses)), {address.host for address in addresses}) == (5, {"127.0.0.1"})
    assert (result.returncode, found["worker 1"].local_rank) == (0, 1)


def test_servers_are_ended_after_the_workers_and_the_evaluator_finishes(jobs):
    script = jobs.script(
        ROLE
        + """
if JOB == "ps":
    signal.signal(signal.SIGTERM, lambda *_: (mark(f"asked{TASK}"), TASK and os._exit(9)))
    mark(f"ps{TASK}")
    time.sleep(200)
elif JOB == "evaler":
    await_marks("asked0", "asked1")
    print("evaluated")
else:
    await_marks("ps0", "ps1")
"""
    )
    result = jobs.run("--cluster", write(FULL), script)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"[evaler 0] evaluated\n", b"")
    assert jobs.states() == {}


@pytest.mark.parametrize(("job", "name"), [("ps", "ps 0"), ("evaler", "evaler 0"), ("trainer", "worker 0")])
def test_any_failure_ends_all_tasks(jobs, job, name):
    script = jobs.script(
        f"{ROLE}mark(f'{{JOB}}{{TASK}}')\nsys.exit(6) if (JOB, TASK) == ({job!r}, 0) else time.sleep(200)"
    )
    result = jobs.run("--cluster", write(FULL), script)
    assert (result.returncode, result.stderr.decode()) == (6, f"distcore: {name} exited with code 6\n")
    assert jobs.states() == {}


def test_each_node_starts_its_own_tasks(jobs):
    results = jobs.run_nodes(*[["--cluster", write(FULL), jobs.script(REPORT)]] * 2)
    first, second = (clusters(result.stdout) for result in results)
    assert (sorted(first), sorted(second)) == (["evaler 0", "ps 0", "worker 0"], ["ps 1", "worker 1"])
    worker = second["worker 1"]
    assert (worker.rank, worker.local_rank, worker.local_world_size) == (1, 0, 1)
    assert worker.ps == first["ps 0"].ps


def test_a_server_waits_for_the_workers_of_other_nodes(jobs):
    script = jobs.script(
        ROLE
        + """
if JOB == "ps":
    signal.signal(signal.SIGTERM, lambda *_: (print(os.path.exists("late.pid")), os._exit(0)))
    time.sleep(200)
elif TASK == 1:
    time.sleep(6)
    mark("late")
"""
    )
    first, second = jobs.run_nodes(*[["--cluster", write("[worker]\nreplicas = 2\n[ps]"), script]] * 2)
    assert (first.returncode, second.returncode, first.stdout) == (0, 0, b"[ps 0] True\n")


def test_the_nodes_meet_at_the_files_coordinator_and_the_workers_elsewhere(jobs):
    address, script = Address.free(), jobs.script(REPORT)
    file = write(f'coordinator = "{address}"\nlogdir = "logs"\n[worker]\nreplicas = 2')
    launchers = [jobs.start("--nodes=2", f"--node-rank={node}", "--cluster", file, script) for node in (0, 1)]
    found = clusters(b"".join(jobs.finish(launcher).stdout for launcher in launchers))
    assert found["worker 0"].coordinator == found["worker 1"].coordinator != address


def test_nodes_with_different_files_are_refused(jobs):
    script = jobs.script("")
    other = write(FULL.replace("2", "4"), "other.toml")
    for result in jobs.run_nodes(["--cluster", write(FULL), script], ["--cluster", other, script]):
        assert (result.returncode, b"Node 1's cluster differs" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("[worker]\nreplica = 2", [], "Did you mean 'replicas'"),
        ("[worker]", ["-n", "2"], "not allowed with"),
        ('[worker]\ntargets = ["203.0.113.9:2222"]', [], "203.0.113.9:2222, which is on no node"),
        ("[worker]\nreplicas = 257", [], "from 1 to 256"),
        ("[worker]\ngpus_per_replica = 1", [], "need 1 GPUs, and it has 0"),
    ],
)
def test_a_cluster_that_cannot_run_is_refused(jobs, capsys, text, options, message):
    assert main(["run", "--cluster", write(text), *options, jobs.script("")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("change", [{"processes": 2}, {"cluster": "cluster.toml"}, {"node": 1}])
def test_a_bad_job_is_refused(change):
    with pytest.raises(ArgumentError, match="Give"):
        LocalJob(["true"], **{"cluster": Cluster()} | change)


def test_a_task_runs_where_its_target_is():
    targets = [Address(host, port) for port, host in enumerate("baab", 1)]
    cluster = Cluster(worker=JobSpec(name="w", replicas=4, targets=targets), ps=JobSpec(name="p", replicas=3))
    assert place(cluster.tasks(), [["a"], ["b"], []]) == [1, 0, 0, 1, 0, 1, 2]
    with pytest.raises(ClusterError, match="Node 3 would run 0 of"):
        place(cluster.tasks(), [["a"], ["b"], [], []])


def test_tasks_without_targets_are_spread_evenly_and_in_order():
    rng = random.Random(0)
    for _ in range(30):
        nodes = rng.randint(1, 6)
        cluster = Cluster(rank=0, world_size=rng.randint(nodes, 20), coordinator="a:1")
        places = place(cluster.tasks(), [[]] * nodes)
        counts = [places.count(node) for node in range(nodes)]
        assert (places, max(counts) - min(counts) <= 1) == (sorted(places), True)


def test_workers_see_each_others_gpus_and_other_tasks_only_their_own():
    assert gpus.share_out([2, 2, 0, 1], 2, {"CUDA_VISIBLE_DEVICES": "5,4,3,2,1,0"}) == [
        "5,4,3,2",
        "5,4,3,2",
        "",
        "1",
    ]
