import os

import pytest

from distcore import cli
from distcore.cluster import detection


@pytest.fixture
def doctor(monkeypatch, capsys):
    def run(*arguments, **environ):
        for name in list(os.environ):
            if name.startswith(("DISTCORE_", "SLURM_", "PMI", "JOB_COMPLETION")):
                monkeypatch.delenv(name)
        for name, value in environ.items():
            monkeypatch.setenv(name, value)
        code = cli.main(["doctor", *arguments])
        return code, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


def test_it_shows_what_was_detected_and_why(doctor):
    code, lines = doctor(
        "--job",
        **{"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"},
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "\x1b[2J"},
        **{"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "DISTCORE_TOKEN": "hush"},
    )
    assert code == 0
    assert {
        "job rank 3 of 4",
        "launcher torchrun",
        "on this host local rank 1 of 2",
        "coordinator 127.0.0.1:29500",
        f"meets at {detection.detect().place}",
        "read RANK=3",
        "passed over Slurm: it says rank 1 of 2, but torchrun comes first",
    } <= set(lines)
    assert not any("\x1b" in line or "hush" in line for line in lines)


def test_it_says_why_a_batch_script_runs_alone(doctor):
    code, lines = doctor("--job", SLURM_JOB_ID="7", SLURM_PROCID="0", SLURM_NTASKS="4")
    assert (code, lines[0]) == (0, "job rank 0 of 1")
    assert "not a task that srun started" in lines[-1]


def test_it_fails_on_broken_variables(doctor):
    code, lines = doctor("--job", PMI_RANK="5", PMI_SIZE="2")
    assert code == 1
    assert lines[0].startswith("job broken: PMI_RANK is 5 and PMI_SIZE is 2")


def test_backends_start_alone_inside_a_job(doctor, monkeypatch):
    monkeypatch.setattr(cli.doctor.discovery, "is_installed", lambda info: info.name == "numpy")
    code, lines = doctor(PMI_RANK="1", PMI_SIZE="2", MPI_LOCALRANKID="1", MPI_LOCALNRANKS="2")
    assert code == 0
    assert "job rank 1 of 2" in lines
    assert any(line.startswith("numpy") and "devices: cpu" in line for line in lines)
