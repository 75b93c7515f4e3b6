"""The public surface stays as tests/surface.txt has it. tests/support/surface.py says what is public."""

import ast
import re
from pathlib import Path

import surface

import distcore

PINNED = surface.PINNED.read_text().splitlines()
PRESENT = surface.listing()


def test_nothing_public_is_lost_or_changed():
    lost = sorted({*PINNED} - {*PRESENT})
    assert lost == [], "Programs rely on these. Only a new optional parameter may change a line."


def test_nothing_is_public_by_accident():
    new = sorted({*PRESENT} - {*PINNED})
    assert new == [], "Hide these, or run tests/support/surface.py to keep them for good."


def test_the_exceptions_name_what_exists():
    classes = {name.rpartition(".")[2]: value for name, value in surface.names()}
    assert {*surface.MADE_BY_DISTCORE, *surface.INTERNAL} <= classes.keys()
    for name, members in surface.ONLY.items():
        assert surface.members(classes[name]) == sorted(members)


def test_every_variable_that_is_read_is_listed():
    source = "".join(path.read_text() for path in Path(distcore.__file__).parent.rglob("*.py"))
    read = set(re.findall(r'"(DISTCORE_[A-Z_]+)"', source))
    assert read == {*surface.ENVIRONMENT, *surface.INTERNAL_ENVIRONMENT}


def test_plugins_import_only_public_names():
    public = {*surface.MODULES, *(name for name, _ in surface.names())}
    imported = set()
    for path in (surface.PINNED.parents[1] / "plugins").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                front = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {front + alias.name for alias in node.names}
    from_core = {name for name in imported if name.partition(".")[0] == "distcore"}
    assert "distcore.backend.Backend" in from_core
    assert sorted(from_core - public) == [], "Move the logic into the core, behind something public."
