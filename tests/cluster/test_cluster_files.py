import re
from pathlib import Path

import pytest

from distcore.cluster import Cluster, JobSpec
from distcore.errors import ClusterError

SERVED = """\
version = 1
logdir = "runs/été"

[worker]
targets = ["a:1", "[::1]:2"]
gpus_per_replica = 2

[ps]
name = "store"
replicas = 3

[evaler]
"""


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8"):
        path = tmp_path / "cluster.toml"
        path.write_bytes(text.encode(encoding))
        return Cluster.from_file(path)

    return from_text


def test_a_file_gives_worker_zero_and_only_the_jobs_that_it_lists(read):
    absent = dict.fromkeys(("controller", "train_summaries"), JobSpec(replicas=0))
    assert read(SERVED) == Cluster(
        mode="async",
        logdir="runs/été",
        worker=JobSpec(name="/job:worker", replicas=2, targets="a:1,[::1]:2", gpus_per_replica=2),
        ps=JobSpec(name="/job:store", replicas=3),
        evaler=JobSpec(name="/job:evaler"),
        coordinator="a:1",
        **absent,
    )
    assert [task.job for task in read(SERVED).tasks()] == ["worker"] * 2 + ["ps"] * 3 + ["evaler"]


def test_the_mode_is_sync_without_servers_unless_it_is_given(read):
    assert read("[worker]\nreplicas = 4").job == "trainer_client"
    assert read('mode = "sync"\n[worker]\n[ps]').synchronous
    assert read('mode = "async"\n[worker]').asynchronous


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(read, encoding):
    assert read(SERVED.replace("\n", "\r\n"), encoding) == read(SERVED)


def test_the_manuals_samples_work(read):
    page = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text()
    (sample,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert len(read(sample).tasks()) == 5
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert names["placer"].loads
    (strategy,) = names["distcore_placers"]().values()
    assert (
        strategy(names["cluster"]).place_variable([1], 4, name="embed.weight") == names["placer"].devices[-1]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "The file is empty"),
        ("# nothing", "has no workers"),
        ("[workers]", "Unknown key 'workers'. Did you mean 'worker'"),
        ("[worker]\n[evaluator]", "Unknown key 'evaluator'. Did you mean 'evaler'"),
        ("[worker]\n[parameter_servers]", "Unknown key 'parameter_servers'. Did you mean 'ps'"),
        ("[worker]\nreplica = 2", "Unknown key 'worker.replica'. Did you mean 'replicas'"),
        ("[worker]\ngpus = 2", "Unknown key 'worker.gpus'. Did you mean 'gpus_per_replica'"),
        ("[Worker]\n", "Did you mean 'worker'"),
        ('[worker]\nmode = "sync"', "'worker.mode'. Move it above"),
        ("replicas = 2", "Put it below the header"),
        ("task = 1\n[worker]", "for_task"),
        ("worker = 2", "worker is 2. Make it a table"),
        ("[[worker]]", "Make it a table"),
        ('[worker]\nreplicas = "2"', "worker.replicas is '2'. Give a whole number"),
        ("[worker]\nreplicas = true", "worker.replicas is True"),
        ("[worker]\n[ps]\nreplicas = -1", "ps.replicas is -1"),
        ("[worker]\nreplicas = 5000", "at most 4096"),
        (
            "[worker]\nreplicas = 2\ntargets = ['a:1']",
            "worker.targets lists 1 addresses and worker.replicas is 2",
        ),
        ("[worker]\ntargets = ['a']", "worker.targets: 'a' is not an address"),
        ("[worker]\ntargets = ['a:1 b:1']", "worker.targets: 'a:1 b:1' is not an address"),
        ("[worker]\ntargets = ['a\u200b:1']", "worker.targets: .* is not a host name"),
        ("[worker]\ntargets = ['a:1']\n[ps]\ntargets = ['a:1']", r"worker.targets\[0\] and ps.targets\[0\]"),
        ("[worker]\n[controller]\nreplicas = 2", "controller.replicas is 2"),
        ("mode = 'async'\n[worker]\nreplicas = 2", "ps.replicas is 0"),
        ("mode = 'synch'\n[worker]", "mode is 'synch'. Did you mean 'sync'"),
        ("mode = ['sync']\n[worker]", "mode is"),
        ("logdir = 2025-01-01\n[worker]", "logdir is .* Give a string"),
        ("version = 2\nnews = 1", "version 2, but this distcore reads only version 1"),
        ("version = '1'\n[worker]", "Write version = 1"),
        ("mode = sync", "line 1.*Put text in quotes"),
        ("do_eval = True", "lower case"),
        ('logdir = "C:\\Users"', "single quotes"),
        ("[worker]\nreplicas: 2", "Write = between"),
        ("[worker]\n[worker]", "each table once"),
        pytest.param("a = " + "[" * 10**5, "nest at most 16 deep", id="deep"),
        pytest.param("#" * (1 << 20) + "\n", "at most 1048576 bytes", id="large"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_remedy(read, text, message):
    with pytest.raises(ClusterError, match=f"cluster.toml: .*{message}"):
        read(text)


def test_bad_paths(tmp_path):
    for path, message in ((tmp_path, "directory"), (tmp_path / "x", "no such cluster file"), (3, "path")):
        with pytest.raises(ClusterError, match=message):
            Cluster.from_file(path)
