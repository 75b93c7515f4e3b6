"""Running the manual's Python samples, all those of one backend in one job.

A sample that does not call `dc.init` gets an open `rt`. It also sees what the samples above it on its page
have defined, and the names that `given` supplies in doc_BACKEND.py. Of a diff, the new side runs.
"""

import ast
import contextlib
import functools
import importlib
import logging
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import launching

import distcore as dc

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block under a comment is a copy of a file, which has tests of its own.
BLOCK = re.compile(r"(?<!-->\n)^```(python|diff)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FRAMEWORK_PAGES = {"pytorch": "torch", "jax": "jax", "tensorflow": "tensorflow"}


class Sample(NamedTuple):
    page: Path
    line: int
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def backend(self):
        """One that needs a model, of no framework in particular, runs on the quickest to start."""
        if named := re.search(r'dc\.init\("(\w+)"', self.code):
            return named[1]
        names = {node.id for node in ast.walk(ast.parse(self.code)) if isinstance(node, ast.Name)}
        implied = "jax" if "jax" in names else "torch" if names & {"model", "make_model"} else "numpy"
        return FRAMEWORK_PAGES.get(self.page.stem, implied)


def samples(backend):
    found = []
    for page in PAGES:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            code = block[2] if block[1] == "python" else re.sub(r"(?m)^(-.*|[+ ])", "", block[2])
            found.append(Sample(page, text.count("\n", 0, block.start(2)) + 1, code))
    return [sample for sample in found if sample.backend == backend]


def samples_test(backend, jobs, dear=()):
    """Jobs are pairs of processes and devices per process. The `dear` ones run only with --full."""
    import pytest

    @functools.cache
    def output(processes, devices):
        options = f"-n{processes}", f"--backend={backend}", f"--devices-per-process={devices}"
        with tempfile.TemporaryDirectory() as folder:
            return launching.run(*launching.distcore_run(*options, __file__, backend), cwd=folder).output

    cases = [
        pytest.param(job, sample, id=f"{job[0]}x{job[1]}-{sample}", marks=[pytest.mark.full] * (job in dear))
        for job in [*jobs, *dear]
        for sample in samples(backend)
    ]

    @pytest.mark.parametrize(("job", "sample"), cases)
    def test(job, sample):
        assert output(*job).count(f"] ran {sample}\n") == job[0], output(*job)[-5000:]

    return test


def write_files(sample):
    """Provide what samples name. Every rank writes the same, and none may read half a file."""
    plans = re.findall(r"```toml\n([^`]*\[mesh\][^`]*)```", sample.page.read_text())
    files = {"plan.toml": (*plans, "[mesh]\ndata = -1\n")[0], "train.py": "", "sample.py": sample.code}
    for name, text in files.items():
        draft = Path(f"{name}.{os.getpid()}")
        draft.write_text(text)
        draft.replace(name)


def run(sample, names):
    given = importlib.import_module(f"doc_{sample.backend}").given
    # A program that takes a plan gets its page's, which is for two devices.
    sys.argv = ["train.py", *["plan.toml"] * (dc.Cluster.detect().world_size == 2)]
    if "dc.init(" not in sample.code:
        names["rt"] = dc.init(sample.backend)
    if "import distcore as dc" not in sample.code or sample.page.name == "README.md":
        names |= {"dc": dc} | given(None if "dc.init(" in sample.code else names["rt"], sample.code)
    exec(compile(sample.code, Path("sample.py").resolve(), "exec"), names)  # AutoGraph reads the file.
    if rt := names.pop("rt", None):
        rt.close()


def main(backend):
    pages = {}
    for sample in samples(backend):
        folder = Path(f"{sample.page.stem}-{sample.line}")
        folder.mkdir(exist_ok=True)
        with contextlib.chdir(folder):
            write_files(sample)
            run(sample, pages.setdefault(sample.page, {"__name__": "__main__"}))
        logging.getLogger("distcore").setLevel(logging.NOTSET)
        print(f"ran {sample}")


if __name__ == "__main__":
    main(sys.argv[1])
