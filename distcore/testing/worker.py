"""What each rank of a job started by `run_checks` runs."""

import importlib.util
import json
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distcore.backend.defaults import AbsentPartError
from distcore.runtime import init
from distcore.runtime.parts import parts_of
from distcore.tensors import totals
from distcore.testing.case import Case
from distcore.testing.runner import SUITE, check_names


def _load(path: Path) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(f"checks_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def _load_checks(files: list[Path], names: set[str]) -> dict[str, Callable[[Case], object]]:
    """Import only the files that define these checks, as an import may take longer than a check."""
    # A user's checks may import the files beside them.
    sys.path += dict.fromkeys(str(file.parent) for file in files if file not in SUITE)
    checks: dict[str, Callable[[Case], object]] = {}
    for file in files:
        if wanted := names.intersection(check_names(file)):
            module = _load(file)
            checks |= {name: module[f"check_{name}"] for name in wanted}
    return checks


def main(folder: str, request: dict[str, Any]) -> None:
    """Run the checks, writing one line for each. An exception ends the job, as ranks may be out of step."""
    with init(timeout=request["timeout"]) as rt, Path(folder, str(rt.rank)).open("w") as results:
        checks = _load_checks([Path(file) for file in request["files"]], set(request["names"]))
        tracer = request["tracer"] and pkgutil.resolve_name(request["tracer"])
        last_steps = parts_of(rt, "run_checks").network.last_steps
        for name in request["names"]:
            totals.forget()  # Each check is a program of its own.
            case = Case(rt, name, tracer)
            start, absent = time.perf_counter(), None
            try:
                checks[name](case)
            except AbsentPartError as error:
                absent = error.part
            except BaseException:
                case.failures.append(traceback.format_exc())
                raise
            finally:
                last_steps.forget()  # A check may set replicas apart on purpose.
                line = [name, case.failures, time.perf_counter() - start, absent]
                print(json.dumps(line), file=results, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
