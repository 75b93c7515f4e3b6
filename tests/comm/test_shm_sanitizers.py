"""The kernel's own tests, against a build with AddressSanitizer and UndefinedBehaviorSanitizer."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from launching import output_of, run

import distcore

HERE = Path(__file__).parent
FLAGS = [
    "-std=c11",
    "-O1",
    "-g",
    "-shared",
    "-fPIC",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
]
QUICK = "(random_collectives and 3) or digests or misuse or timeout or kill-in-call or results"


def gcc(*arguments):
    return output_of("gcc", *arguments).strip()


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """A folder with a copy of the package, and the environment in which Python can load its kernel."""
    folder = tmp_path_factory.mktemp("sanitized")
    shutil.copytree(
        Path(distcore.__file__).parent, folder / "distcore", ignore=shutil.ignore_patterns("*.so")
    )
    sources = (HERE.parents[1] / "distcore/comm/shm/kernel-src").glob("*.c")
    kernel = folder / "distcore/comm/shm/_kernel.abi3.so"
    gcc(*FLAGS, "-I", sysconfig.get_path("include"), *sources, "-lm", "-o", kernel)
    pool = HERE.parents[1] / "distcore/tensors/pool.c", "-o", folder / "distcore/tensors/_pool.abi3.so"
    gcc(*FLAGS, "-I", sysconfig.get_path("include"), *pool)
    environ = {
        "PYTHONPATH": str(folder),
        "PYTHONMALLOC": "malloc",  # So that the kernel's own blocks, which Python allocates, have guards.
        "LD_PRELOAD": gcc("-print-file-name=libasan.so"),
        # Python never frees everything. Reports go to files, as a rank that is meant to die may write one.
        "ASAN_OPTIONS": f"detect_leaks=0:log_path={folder}/report",
        "UBSAN_OPTIONS": f"print_stacktrace=1:log_path={folder}/report",
    }
    where = "from distcore.comm.shm import _kernel; print(_kernel.__file__)"
    assert output_of(sys.executable, "-c", where, environ=environ, cwd=folder) == f"{kernel}\n"
    return folder, environ


@pytest.mark.parametrize(
    "chosen", [QUICK, pytest.param(f"not ({QUICK})", marks=pytest.mark.full)], ids=["some", "rest"]
)
def test_the_kernel_is_clean(sanitized, chosen):
    folder, environ = sanitized
    files = [HERE / "test_shm.py", HERE / "test_shm_arithmetic.py", HERE.parent / "tensors/test_results.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    ending = run(*command, environ=environ, cwd=folder, timeout=800)
    assert [report.read_text() for report in folder.glob("report*")] == []
    assert ending.code == 0, str(ending)
