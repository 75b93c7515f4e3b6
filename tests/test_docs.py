"""The manual's samples that are whole programs run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "import distcore as dc" in code and "dc.init()" in code
]


@pytest.mark.parametrize("devices", ["1", "2", "4"])
@pytest.mark.parametrize("code", PROGRAMS)
def test_a_sample_runs(code, devices, monkeypatch):
    monkeypatch.setenv("DISTCORE_BACKEND", "numpy")
    monkeypatch.setenv("DISTCORE_DEVICES_PER_PROCESS", devices)
    names = {}
    exec(code, names)
    assert len(names["rt"].devices) == int(devices)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
