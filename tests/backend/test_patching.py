"""A patch acts only on a target that is as the plugin expects, and comes off in any order."""

import itertools
import sys
import types

import pytest

from distcore import BackendError
from distcore.backend import Patch

SOURCE = """
__version__ = "9.1"
def _write(value, file): return [value]
def save(value): return (lambda: _write(value, None))()
def load(): pass
class Base:
    @staticmethod
    def make(): return ["base"]
class Derived(Base): pass
"""


@pytest.fixture
def framework(monkeypatch, request):
    module = types.ModuleType(f"framework_{abs(hash(request.node.name))}")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def adding(mark):
    return lambda original: lambda *args: [*original(*args), mark]


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_scopes_end_in_any_order(framework, order):
    name, original = framework.__name__, framework._write
    patch = Patch(f"{name}:_write", "Why.", parameters="value", used_by=f"{name}:save")
    scopes = {mark: patch.installed(adding(mark)) for mark in "abc"}
    for scope in scopes.values():
        scope.__enter__()
    for mark in order:
        assert framework.save(0) == [0, *scopes]
        scopes.pop(mark).__exit__(None, None, None)
    assert framework._write is original


def test_inherited_and_static_methods_come_back_as_they_were(framework):
    before = dict(vars(framework.Base)), dict(vars(framework.Derived))
    for kind in ("Base", "Derived"):
        with Patch(f"{framework.__name__}:{kind}.make", "Why.").installed(adding(kind)):
            assert framework.Derived.make() == ["base", kind]
    assert (dict(vars(framework.Base)), dict(vars(framework.Derived))) == before


@pytest.mark.parametrize(
    ("target", "options", "said"),
    [
        ("_read", {}, "_read is not where it was"),
        ("Gone.make", {}, "is not where it was"),
        ("_write", {"parameters": "file value"}, r"takes \(value, file\), not \(file, value\)"),
        ("_write", {"used_by": "{}:load"}, "is no longer used by .*:load"),
    ],
)
def test_a_changed_framework_is_refused_untouched(framework, target, options, said):
    options = {key: value.format(framework.__name__) for key, value in options.items()}
    with pytest.raises(BackendError, match=f"9.1: .*{said}.* Files need it. Upgrade"):
        Patch(f"{framework.__name__}:{target}", "Files need it.", **options).install(adding("a"))
    assert framework.save(0) == [0]
