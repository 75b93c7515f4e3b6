"""Launching a job that runs checks, and collecting what its ranks found."""

import ast
import io
import json
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import attrs

from distcore.cluster.environment import SHARED_MEMORY
from distcore.errors import CommunicationTimeoutError
from distcore.launch import LocalJob, launch

Files = str | Path | Sequence[str | Path]


def _files(*names: str) -> tuple[Path, ...]:
    return tuple(Path(__file__).resolve().with_name("checks") / f"{name}.py" for name in names)


PROCESS_SUITE = _files("all_reduce", "collectives", "training", "mismatches")
"""The part of the conformance suite on collectives between processes, mismatches and training."""
SHARDING_SUITE = _files("placement", "manual", "variables")
"""The part on sharded tensors and variables."""
LOOP_SUITE = _files("loops", "inputs")
"""The part on what a training loop needs under a plan."""
ALGORITHM_SUITE = _files("schedules", "batch")
"""The part on all-reduce algorithms and on `BatchAllReduce`."""
CHECKPOINT_SUITE = _files("checkpoints")
"""The part on saving and loading."""
SUITE = PROCESS_SUITE + SHARDING_SUITE + LOOP_SUITE + ALGORITHM_SUITE + CHECKPOINT_SUITE


def _paths(files: Files) -> list[Path]:
    return [Path(file).resolve() for file in ([files] if isinstance(files, str | Path) else files)]


def check_names(files: Files = SUITE) -> list[str]:
    """Return the checks in some Python files, in order and without the ``check_``. Imports nothing."""
    return [
        node.name.removeprefix("check_")
        for path in _paths(files)
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("check_")
    ]


@attrs.frozen
class Report:
    """The outcome of a job."""

    failures: Mapping[str, Sequence[str]]
    """For each check, what went wrong on each rank. Empty for one that passed."""
    seconds: Mapping[str, float]
    """What each check took on rank 0."""
    exit_code: int
    output: str
    absent: Mapping[str, str] = attrs.Factory(dict)
    """The checks that need an optional part which the backend lacks, each with the name of that part."""

    @property
    def passed(self) -> bool:
        """Whether no check failed and the job ended cleanly."""
        return self.exit_code == 0 and not any(self.failures.values())

    def require(self, name: str) -> None:
        """Raise an `AssertionError` unless this check passed on every rank and the job ended cleanly."""
        if name in self.absent:
            raise AssertionError(f"The check needs {self.absent[name]}, which the backend leaves out.")
        if self.failures[name] or self.exit_code:
            ending = f"\nThe job ended with code {self.exit_code}:\n{self.output[-6000:]}"
            raise AssertionError("\n".join(self.failures[name][:12]) + (ending if self.exit_code else ""))


def run_checks(
    backend: str,
    files: Files = SUITE,
    *,
    processes: int = 1,
    devices_per_process: int = 1,
    shared_memory: bool = True,
    tracer: str | None = None,
    select: str | Collection[str] = "",
    timeout: float = 600.0,
) -> Report:
    """Run the checks of some files, by default the conformance suite, in one job of real processes.

    Args:
        shared_memory: False switches the kernel off, leaving the framework's engine.
        tracer: ``module:name`` of a function such as ``jax:jit``, under which checks then run as well.
        select: Keep only the checks whose names contain this text, or are in this collection.
        timeout: Seconds for the whole job.
    """
    names = [name for name in check_names(files) if _is_selected(name, select)]
    paths, output = list(map(str, _paths(files))), io.BytesIO()
    request = json.dumps({"files": paths, "names": names, "tracer": tracer, "timeout": timeout / 2})
    with tempfile.TemporaryDirectory(prefix="distcore-checks-") as folder:
        job = LocalJob(
            command=[sys.executable, "-m", "distcore.testing.worker", folder, request],
            processes=processes,
            backend=backend,
            devices_per_process=devices_per_process,
            environ={SHARED_MEMORY: str(int(shared_memory))},
            pin=False,
        )
        try:
            exit_code = launch(job, timeout=timeout, stdout=output, stderr=output)
        except CommunicationTimeoutError:
            exit_code = 124
        results = [_read(Path(folder, str(rank))) for rank in range(processes)]
    failures = {
        name: [
            f"rank {rank}: {failure}"
            for rank, result in enumerate(results)
            for failure in (result[name][0] if name in result else ["did not finish"])
        ]
        for name in names
    }
    seconds = {name: result[1] for name, result in results[0].items()}
    absent = {name: part for result in results for name, (_, _, part) in result.items() if part}
    return Report(failures, seconds, exit_code, output.getvalue().decode(errors="replace"), absent)


def _is_selected(name: str, select: str | Collection[str]) -> bool:
    return select in name if isinstance(select, str) else name in select


def _read(path: Path) -> dict[str, tuple[list[str], float, str | None]]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {name: (failures, seconds, absent) for name, failures, seconds, absent in map(json.loads, lines)}
