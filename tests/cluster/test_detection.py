"""The variables are those that Slurm 22.05, MPICH 5, Open MPI 5 and torchrun 2.13 set in real runs."""

import json
import random
import socket

import pytest
from launcher_runs import on_this_host
from launching import run

from distcore.cluster import Address, Cluster, detection, torch_variables
from distcore.errors import ClusterError


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


BATCH = variables(
    "SLURM_JOB_ID=31 SLURM_JOB_NODELIST=gpu[07-09] SLURM_NTASKS=12 SLURM_TASKS_PER_NODE=4(x3) "
    "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_GTIDS=0"
)
SRUN = BATCH | variables(
    "SLURM_STEP_ID=2 SLURM_STEP_NODELIST=gpu[08-09] SLURM_STEP_NUM_TASKS=7 SLURM_NTASKS=7 "
    "SLURM_STEP_TASKS_PER_NODE=4,3 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=1"
)
SRUN_ONE_NODE = SRUN | variables(
    "SLURM_STEP_NODELIST=gpu08 SLURM_STEP_TASKS_PER_NODE=7 SLURM_LOCALID=5 SLURM_NODEID=0"
)
FIRST_TASK = variables("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0")
TORCHRUN = variables(
    "RANK=6 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=29500 "
    "TORCHELASTIC_RUN_ID=none"
)
TORCHRUN_ONE_NODE = TORCHRUN | variables("LOCAL_RANK=6 LOCAL_WORLD_SIZE=8")
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=3 "
    "PMIX_NAMESPACE=prterun-node-123@1 PMIX_RANK=1"
)
HYDRA = variables("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4")
GIVEN = {"DISTCORE_COORDINATOR": "[::1]:29500"}
POD = variables("JOB_COMPLETION_INDEX=2 HOSTNAME=train-job-2 DISTCORE_WORLD_SIZE=3")
BY_HAND = variables("RANK=5 WORLD_SIZE=7 MASTER_ADDR=node0 MASTER_PORT=29500")
# These follow the sources of Kubeflow Trainer's plugins, and of JAX's detection of TPUs.
KUBEFLOW_JAX = variables(
    "JOB_COMPLETION_INDEX=2 JAX_PROCESS_ID=2 JAX_NUM_PROCESSES=4 JAX_COORDINATOR_ADDRESS=t-node-0-0.t:29500"
)
KUBEFLOW_TORCH = variables(
    "JOB_COMPLETION_INDEX=2 PET_NODE_RANK=2 PET_NNODES=4 PET_NPROC_PER_NODE=auto "
    "PET_MASTER_ADDR=t-node-0-0.t PET_MASTER_PORT=29500"
)
TPU = variables("JOB_COMPLETION_INDEX=2 TPU_WORKER_ID=2 TPU_WORKER_HOSTNAMES=t-0.t,t-1.t,t-2.t,t-3.t")
SLICES = variables("MEGASCALE_NUM_SLICES=3 MEGASCALE_SLICE_ID=1 MEGASCALE_COORDINATOR_ADDRESS=s-0.t:8080")
TF_JOBS = {"worker": ["b:1", "a:2"], "chief": ["a:1"], "ps": ["p:1", "p:2"]}


def tf_config(kind, index, **jobs):
    return {"TF_CONFIG": json.dumps({"cluster": jobs or TF_JOBS, "task": {"type": kind, "index": index}})}


def ranks(environ):
    cluster = Cluster.detect(environ)
    return cluster.rank, cluster.world_size, cluster.local_rank, cluster.local_world_size


@pytest.mark.parametrize(
    ("environ", "launcher", "expected", "host"),
    [
        (TORCHRUN, "torchrun", (6, 8, 2, 4), "node0"),
        (BATCH | variables("SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=1"), "Slurm", (5, 12, 1, 2), "gpu07"),
        (variables("RANK=1 WORLD_SIZE=2 MASTER_ADDR=::1 MASTER_PORT=1"), "torchrun", (1, 2, 1, 2), "::1"),
        (
            variables("RANK=1 WORLD_SIZE=2 MASTER_ADDR=[fd00::2] MASTER_PORT=1"),
            "torchrun",
            (1, 2, 0, 1),
            "fd00::2",
        ),
        (SRUN, "Slurm", (5, 7, 1, 3), "gpu08"),
        (SRUN_ONE_NODE, "Slurm", (5, 7, 5, 7), "gpu08"),
        (SRUN | variables("PMI_RANK=5 PMI_SIZE=7"), "Slurm", (5, 7, 1, 3), "gpu08"),
        (SRUN | {"WORLD_SIZE": "7", "MASTER_ADDR": "gpu08"}, "Slurm", (5, 7, 1, 3), "gpu08"),
        (SRUN | {"RANK": "16"}, "Slurm", (5, 7, 1, 3), "gpu08"),
        (OPEN_MPI, "Open MPI", (1, 3, 1, 3), "127.0.0.1"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "6"} | GIVEN, "Open MPI", (1, 6, 1, 3), "::1"),
        (HYDRA, "MPICH", (3, 4, 3, 4), "127.0.0.1"),
        (variables("PMI_RANK=3 PMI_SIZE=4") | GIVEN, "MPICH", (3, 4, 0, 1), "::1"),
        (tf_config("worker", 1), "TF_CONFIG", (2, 3, 1, 2), "a"),
        (POD | GIVEN, "Kubernetes", (2, 3, 0, 1), "::1"),
        (POD | {"MASTER_ADDR": "pod0"}, "Kubernetes", (2, 3, 0, 1), "pod0"),
        (SRUN | BY_HAND, "torchrun", (5, 7, 1, 3), "node0"),
        (OPEN_MPI | BY_HAND | variables("RANK=1 WORLD_SIZE=3"), "torchrun", (1, 3, 1, 3), "node0"),
        (OPEN_MPI | variables("OMPI_COMM_WORLD_SIZE=6 MASTER_ADDR=node0"), "Open MPI", (1, 6, 1, 3), "node0"),
        (KUBEFLOW_JAX, "Kubeflow's JAX runtime", (2, 4, 0, 1), "t-node-0-0.t"),
        (KUBEFLOW_JAX | GIVEN, "Kubeflow's JAX runtime", (2, 4, 0, 1), "::1"),
        (KUBEFLOW_TORCH, "Kubeflow's PyTorch runtime", (2, 4, 0, 1), "t-node-0-0.t"),
        (TPU, "TPU slices", (2, 4, 0, 1), "t-0.t"),
        (TPU | SLICES, "TPU slices", (6, 12, 0, 1), "s-0.t"),
    ],
)
def test_each_launcher(environ, launcher, expected, host, monkeypatch):
    for name in ("socket", "getaddrinfo", "gethostname"):  # Detection contacts nothing and looks nothing up.
        monkeypatch.delattr(socket, name)
    found = detection.detect(environ)
    assert (found.launcher, ranks(environ), found.cluster.coordinator.host) == (launcher, expected, host)
    assert set(found.variables) <= set(environ.items())
    assert Cluster.detect(found.cluster.to_environ()) == found.cluster
    assert Cluster.detect(environ | Cluster().to_environ()) == Cluster()


@pytest.mark.parametrize(
    "environ",
    [
        variables("SLURM_JOB_ID=31"),
        variables("SLURM_JOB_ID=31 SLURM_NTASKS=4 SLURM_JOB_NODELIST=a[1-2]"),
        BATCH,
        BATCH | {"WORLD_SIZE": "12"},
        BATCH | variables("JAX_NUM_PROCESSES=12 JAX_COORDINATOR_ADDRESS=gpu07:1"),
        variables("JOB_COMPLETION_INDEX=0 TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=localhost"),
        variables("WORLD_SIZE=1 LOCAL_RANK=-1 MASTER_ADDR=localhost"),
        SRUN | FIRST_TASK | variables("SLURM_STEP_ID=4294967290 SLURM_PTY_PORT=4000"),
        SRUN | FIRST_TASK | variables("SLURM_STEP_ID=0 SLURM_PTY_PORT=4000 SLURM_JOB_NAME=bash"),
        variables("JOB_COMPLETION_INDEX=4"),
        variables("TF_CONFIG={}"),
        variables("RANK=16"),
    ],
)
def test_a_shell_or_a_script_in_a_job_is_one_process_and_the_reason_is_kept(environ):
    found = detection.detect(environ)
    assert (found.cluster, found.launcher) == (Cluster(), None)
    assert found.passed_over


@pytest.mark.parametrize(
    "shell", ["SLURM_STEP_ID=1 SLURM_JOB_NAME=bash", "SLURM_STEP_ID=0 SLURM_JOB_NAME=interactive"]
)
def test_a_step_started_from_an_interactive_shell_is_a_job(shell):
    assert ranks(SRUN | FIRST_TASK | variables(f"SLURM_PTY_PORT=4000 {shell}")) == (0, 7, 0, 4)


OWN = Cluster(rank=1, world_size=2, coordinator="127.0.0.1:5").to_environ()


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        (TORCHRUN, SRUN),
        (variables("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none"), SRUN),
        (TORCHRUN, OPEN_MPI),
        (TORCHRUN, POD),
        (TORCHRUN, KUBEFLOW_TORCH | variables("PET_NPROC_PER_NODE=4 JOB_COMPLETION_INDEX=")),
        (TORCHRUN, tf_config("chief", 0)),
        (TORCHRUN, {"TF_CONFIG": "{broken"}),
        (OPEN_MPI, SRUN),
        (HYDRA, SRUN),
        (HYDRA, POD),
        *((OWN, outer) for outer in (TORCHRUN, SRUN, HYDRA, OPEN_MPI, POD, tf_config("ps", 0))),
    ],
)
def test_the_inner_launcher_counts(inner, outer):
    found = detection.detect(outer | inner)
    assert found.cluster == Cluster.detect(inner)
    assert len(found.passed_over) == 1


def test_the_launchers_copies_of_torchruns_variables_are_not_taken_for_torchrun():
    copies = torch_variables.describe(Cluster.detect(OWN), 0, Address("127.0.0.1", 6))
    assert detection.detect(OWN | copies).passed_over == ()
    assert Cluster.detect(copies) == Cluster()
    for inner in (HYDRA, TORCHRUN):
        assert Cluster.detect(copies | inner) == Cluster.detect(inner)


def test_open_mpis_hosts_derive_one_port_from_master_addr():
    first = OPEN_MPI | variables("OMPI_COMM_WORLD_SIZE=6 MASTER_ADDR=node0 PMIX_SERVER_URI2=a")
    assert place(first) == place(first | {"PMIX_SERVER_URI2": "b"}) != Address("node0", 29500)


@pytest.mark.parametrize("listed", [{}, {"evaluator": ["e:1"]}])
def test_the_chief_is_rank_zero_and_servers_and_evaluators_are_outside(listed):
    tasks = [("chief", 0), ("worker", 0), ("worker", "1"), ("ps", 1), ("evaluator", 0)]
    clusters = [Cluster.detect(tf_config(*task, **TF_JOBS, **listed)) for task in tasks]
    assert [(each.job, each.task, each.rank, each.world_size) for each in clusters] == [
        ("trainer", 0, 0, 3),
        ("trainer", 1, 1, 3),
        ("trainer", 2, 2, 3),
        ("ps", 1, 0, 1),
        ("evaler", 0, 0, 1),
    ]
    assert {(each.mode, each.coordinator, each.ps.targets) for each in clusters} == {
        ("async", Address("a", 1), ("p:1", "p:2"))
    }
    assert clusters[0].worker_cluster_def == {"worker": ["a:1", "b:1", "a:2"]}


def test_other_forms_of_tf_config():
    assert Cluster.detect(tf_config("worker", 1, worker=["a:1", "b:1"])).synchronous
    assert ranks(tf_config("worker", 0, master=["a:1"], worker={"1": "c:1", "0": "b:1"})) == (1, 3, 0, 1)
    assert ranks({"TF_CONFIG": '{"cluster": {"chief": ["a:1"]}, "environment": "cloud"}'}) == (0, 1, 0, 1)


def place(environ):
    return detection.rendezvous_place(Cluster.detect(environ), environ)


def test_under_torchrun_rank_zero_keeps_off_the_port_that_is_reported():
    assert Cluster.detect(TORCHRUN).coordinator == Address("node0", 29500)
    assert place(TORCHRUN).host == "node0"
    assert place(TORCHRUN).port != 29500
    assert place(TORCHRUN) == place(TORCHRUN | variables("RANK=0 LOCAL_RANK=0 TORCHELASTIC_RESTART_COUNT=1"))
    assert place(TORCHRUN) == place(TORCHRUN | {"DISTCORE_COORDINATOR": "node0:29500"})


@pytest.mark.parametrize("environ", [TORCHRUN, TORCHRUN_ONE_NODE, SRUN, HYDRA, tf_config("ps", 0)])
def test_the_users_coordinator_is_used_as_it_is(environ):
    assert place(environ | GIVEN) == Cluster.detect(environ | GIVEN).coordinator == Address("::1", 29500)
    assert detection.rendezvous_place(Cluster(world_size=2, coordinator="x:9"), environ) == Address("x", 9)


def test_a_cluster_given_in_code_ignores_a_broken_environment():
    assert detection.rendezvous_place(Cluster(world_size=2, coordinator="x:9"), {"PMI_RANK": "?"}) == Address(
        "x", 9
    )


@pytest.mark.parametrize(
    ("environ", "other_rank", "other_job"),
    [
        (TORCHRUN_ONE_NODE, "RANK=0 LOCAL_RANK=0", "MASTER_PORT=29501"),
        (SRUN_ONE_NODE, "SLURM_PROCID=0 SLURM_LOCALID=0", "SLURM_STEP_ID=3"),
        (SRUN_ONE_NODE, "SLURM_PROCID=0 SLURM_LOCALID=0", "SLURM_JOB_ID=32"),
        (
            OPEN_MPI,
            "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_LOCAL_RANK=0",
            "PMIX_NAMESPACE=prterun-node-124@1",
        ),
    ],
)
def test_on_one_host_each_job_has_a_socket_of_its_own(environ, other_rank, other_job):
    assert isinstance(place(environ), str)
    assert place(environ) == place(environ | variables(other_rank)) != place(environ | variables(other_job))


def test_real_mpiexec_jobs_have_a_socket_each_also_behind_wrapper_scripts():
    *mpiexec, python = on_this_host("mpiexec", 2)
    # The second command keeps the shell alive, so that the ranks have different parents.
    command = [*mpiexec, "sh", "-c", '"$0" -m distcore doctor --job; true', python]
    places = []
    for _ in range(2):
        done = run(*command, timeout=120)
        first, second = (line for line in done.stdout.splitlines() if "the local socket" in line)
        assert first == second
        places.append(first)
    assert places[0] != places[1]


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (TORCHRUN | {"RANK": "8"}, "RANK is 8 and WORLD_SIZE is 8"),
        (TORCHRUN | {"RANK": "-1"}, "RANK is '-1'"),
        (TORCHRUN | {"RANK": 1}, "RANK has the type int"),
        (TORCHRUN | {"WORLD_SIZE": ""}, "Set both RANK and WORLD_SIZE"),
        (TORCHRUN | {"WORLD_SIZE": "999999999"}, "WORLD_SIZE is 999999999"),
        (TORCHRUN | {"LOCAL_RANK": "4"}, "LOCAL_RANK is 4 and LOCAL_WORLD_SIZE is 4"),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "9"}, "LOCAL_WORLD_SIZE is 9 and WORLD_SIZE is 8"),
        (TORCHRUN | {"MASTER_PORT": "70000"}, "MASTER_PORT is 70000"),
        (TORCHRUN | {"MASTER_ADDR": ""}, "Set DISTCORE_COORDINATOR.*MASTER_ADDR and MASTER_PORT"),
        (TORCHRUN | {"MASTER_ADDR": "node0:29500"}, "MASTER_ADDR is 'node0:29500'"),
        (TORCHRUN | {"MASTER_ADDR": "gpu[08-09]"}, "MASTER_ADDR is"),
        (TORCHRUN | {"DISTCORE_COORDINATOR": "node0"}, "DISTCORE_COORDINATOR: 'node0' is not an address"),
        (SRUN | {"SLURM_PROCID": "7"}, "SLURM_PROCID is 7 and SLURM_STEP_NUM_TASKS is 7"),
        (SRUN | {"SLURM_PROCID": "0"}, "SLURM_NODEID is 1.*Set DISTCORE_COORDINATOR"),
        (SRUN | {"SLURM_STEP_NODELIST": "gpu[08-"}, "SLURM_STEP_NODELIST: .* brackets"),
        (SRUN | {"SLURM_NODEID": "2"}, "SLURM_NODEID is 2, but SLURM_STEP_NODELIST has 2 hosts"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, "adds up to 8 tasks, but SLURM_STEP_NUM_TASKS is 7"),
        (SRUN | {"SLURM_LOCALID": "3"}, "SLURM_STEP_TASKS_PER_NODE has no task 3"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "6"}, "Set DISTCORE_COORDINATOR.*mpirun -x"),
        (
            HYDRA | variables("RANK=0 WORLD_SIZE=1"),
            "RANK, WORLD_SIZE describe a job of one process, but PMI_RANK",
        ),
        (OPEN_MPI | HYDRA, "OMPI_COMM_WORLD_RANK .* rank 1 of 3, but PMI_RANK .* rank 3 of 4"),
        (HYDRA | {"PMI_SIZE": "8"}, "PMI_RANK, PMI_SIZE.*Set DISTCORE_COORDINATOR"),
        (variables("PMI_PORT=a:1 PMI_ID=0 MPI_LOCALRANKID=0"), "without -pmi-port"),
        (variables("PMIX_RANK=1 PMIX_NAMESPACE=job"), "PMIX_RANK is set.*DISTCORE_WORLD_SIZE"),
        (variables("LOCAL_WORLD_SIZE=4 LOCAL_RANK=0"), "LOCAL_WORLD_SIZE is set for a job of several"),
        (variables("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2"), "SLURM_STEP_NUM_TASKS is set for a job"),
        (variables("WORLD_SIZE=8 MASTER_ADDR=node0"), "WORLD_SIZE is set for a job of several.*To run alone"),
        (BATCH | variables("LOCAL_RANK=1 WORLD_SIZE=4"), "LOCAL_RANK is set for a job of several"),
        (variables("JAX_COORDINATOR_ADDRESS=a:1"), "JAX_COORDINATOR_ADDRESS is set for a job of several"),
        (KUBEFLOW_JAX | {"JAX_PROCESS_ID": ""}, "JAX_NUM_PROCESSES is set for a job of several"),
        (KUBEFLOW_JAX | {"JAX_NUM_PROCESSES": ""}, "Set both JAX_PROCESS_ID and JAX_NUM_PROCESSES"),
        (KUBEFLOW_JAX | {"JAX_COORDINATOR_ADDRESS": ""}, "Or set JAX_COORDINATOR_ADDRESS"),
        (
            KUBEFLOW_JAX | variables("SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_ID=0"),
            "describe a job of one process, but JAX_PROCESS_ID",
        ),
        (KUBEFLOW_TORCH | {"PET_NODE_RANK": ""}, "PET_NNODES is set for a job of several"),
        (KUBEFLOW_TORCH | {"PET_MASTER_ADDR": ""}, "Or set PET_MASTER_ADDR"),
        (KUBEFLOW_TORCH | {"PET_NPROC_PER_NODE": "8"}, "asks for 8 processes.*with torchrun"),
        (TPU | {"TPU_WORKER_ID": ""}, "TPU_WORKER_ID is not set, and TPU_WORKER_HOSTNAMES gives 4"),
        (TPU | {"TPU_WORKER_HOSTNAMES": ""}, "TPU_WORKER_ID is set for a job of several"),
        (TPU | SLICES | {"MEGASCALE_SLICE_ID": "3"}, "MEGASCALE_SLICE_ID is 3"),
        (POD, "Set DISTCORE_COORDINATOR.*train-job-0.SERVICE"),
        (POD | GIVEN | {"DISTCORE_WORLD_SIZE": ""}, "DISTCORE_WORLD_SIZE is not. Set it to .* completions"),
        (
            POD | GIVEN | {"DISTCORE_WORLD_SIZE": "2"},
            "JOB_COMPLETION_INDEX is 2 and DISTCORE_WORLD_SIZE is 2",
        ),
        ({"TF_CONFIG": "{'cluster': {}}"}, "TF_CONFIG is not valid JSON"),
        ({"TF_CONFIG": "[" * 10**5}, "TF_CONFIG is not valid JSON"),
        ({"TF_CONFIG": "[]"}, "TF_CONFIG is '..'"),
        ({"TF_CONFIG": json.dumps({"cluster": TF_JOBS})}, "TF_CONFIG: task.type is missing"),
        (
            {"TF_CONFIG": '{"task": {"type": "worker", "index": 1}}'},
            "TF_CONFIG: task.index is 1, but cluster",
        ),
        (tf_config("worker", 2), "TF_CONFIG: task.index is 2, but cluster.worker lists 2"),
        (tf_config("wroker", 0), "TF_CONFIG: task.type is 'wroker'. Did you mean 'worker'"),
        (tf_config("worker", 0, workers=["a:1"]), "TF_CONFIG: .*'workers'. Did you mean 'worker'"),
        (tf_config("chief", 0, chief=["a:1"], master=["b:1"]), "TF_CONFIG: cluster lists 2 chiefs"),
        (tf_config("worker", 0, worker=["a"]), "TF_CONFIG: cluster.worker: .*not an address"),
        (tf_config("worker", 0, worker=["a:1", "a:1"]), "TF_CONFIG: .* are both a:1"),
        (tf_config("worker", 3, worker={"3": "a:1"}), "TF_CONFIG: cluster.worker is .* List every task"),
        (tf_config("ps", 0, ps=["a:1"]), "TF_CONFIG: cluster lists no chief and no worker"),
        (OWN | {"DISTCORE_CLUSTER": '{"jobs": 1}'}, "DISTCORE_CLUSTER: Unknown key 'jobs'"),
        (
            OWN | {"DISTCORE_CLUSTER": '{"job": "ps", "task": 0}'},
            "contradicts.*DISTCORE_RANK.*DISTCORE_CLUSTER",
        ),
    ],
)
def test_bad_variables_are_named(environ, message):
    with pytest.raises(ClusterError, match=message):
        Cluster.detect(environ)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_variables_gives_a_cluster_or_an_error_that_names_one(seed):
    rng = random.Random(seed)
    sets = [TORCHRUN, SRUN, OPEN_MPI, HYDRA, POD, GIVEN, OWN, tf_config("worker", 1)]
    sets += [KUBEFLOW_JAX, KUBEFLOW_TORCH, TPU | SLICES]
    odd = [
        "",
        "0",
        "1",
        "3",
        "-1",
        "x",
        "٣",
        "9" * 5000,
        "[",
        "a:1",
        "[]",
        "\udc80",
        '{"cluster": 1}',
        '{"task": []}',
    ]
    for _ in range(500):
        environ = {name: value for each in rng.sample(sets, 2) for name, value in each.items()}
        environ |= {name: rng.choice(odd) for name in rng.sample(sorted(environ), 2)}
        try:
            outcome = Cluster.detect(environ)
        except ClusterError as error:
            outcome = str(error)
        if isinstance(outcome, str):
            assert any(name in outcome for name in environ), outcome
            assert len(outcome) < 1000
        else:
            assert outcome.world_size == 1 or outcome.coordinator
