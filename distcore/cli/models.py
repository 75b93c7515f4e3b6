"""Finding the parameters of a model that is named on the command line."""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from distcore.backend import BackendInfo, discovery
from distcore.cli.saved_models import saved_parameters
from distcore.cluster.environment import BACKEND
from distcore.errors import ArgumentError, BackendError, DistcoreError, offer
from distcore.parameters import Parameter


def parameters_of(model: str, backend: str | None, select: str = "") -> list[Parameter]:
    """Describe the model in a checkpoint or a part of one, or the one that ``module:function`` returns."""
    if "://" in model or (os.path.exists(model) and not model.endswith(".py")):
        return saved_parameters(model, select)
    if select:
        raise ArgumentError(f"--select names a part of a checkpoint, and {model!r} is none. Leave it out.")
    if not (factory := re.fullmatch(r"(.+):([\w.]+)", model)):
        raise ArgumentError(
            f"{model!r} is no model. Give a checkpoint, a file, folder or index of weights, "
            "or a function that builds the model, as package.module:function or file.py:function."
        )
    source, name = factory.groups()
    # The model's own output must not end up in a plan that is being printed.
    with contextlib.redirect_stdout(sys.stderr):
        with _users_code(f"Importing {source}"):
            module = _import_file(source) if source.endswith(".py") else _import_module(source)
        build = _function(module, source, name)
        describe = discovery.load(_backend(backend)).parameters_of
        with _users_code(f"Building {model}"):
            return describe(build)


def _backend(name: str | None) -> BackendInfo:
    registry = discovery.discover()
    if name := name or os.environ.get(BACKEND):
        return registry.find(name)
    try:
        return registry.choose()
    except BackendError as error:
        raise BackendError(f"{error} This command takes --backend.") from None


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _import_file(path: str) -> ModuleType:
    """Import a script as Python would run it, but without its ``__main__`` block."""
    file = Path(path).absolute()
    name = f"_model_{file.stem}" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise ArgumentError(f"There is no file {path}. Check the path.")
    sys.path.insert(0, str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _function(module: ModuleType, source: str, name: str) -> Callable[[], Any]:
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise ArgumentError(f"{source} has no function {name!r}. {offer(name, public)}")
    return found


@contextlib.contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except DistcoreError:
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if frame.filename.startswith("<") else f" ({frame.filename}, line {frame.lineno})"
        raise ArgumentError(f"{doing} raised {type(error).__name__}: {error}{where}") from error
