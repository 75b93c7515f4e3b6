"""Saving and loading a program's state."""

import contextlib
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from distcore.backend.checkpoints import Checkpoints
from distcore.checkpoint import exporting, pending, store
from distcore.checkpoint.pending import PendingSave
from distcore.checkpoint.state import loading, names
from distcore.checkpoint.state.changes import Comparison
from distcore.checkpoint.state.names import Patterns, Rename
from distcore.checkpoint.state.report import LoadReport
from distcore.checkpoint.state.saved import Saved
from distcore.checkpoint.state.saving import contents_of
from distcore.checkpoint.state.targets import LoadOptions, Targets, Transform
from distcore.checkpoint.state.translation import Translated, translators_in
from distcore.checkpoint.state.walk import Walk
from distcore.checkpoint.store import CheckpointGroup, cleanup
from distcore.checkpoint.store.files import Path, open_folder
from distcore.checkpoint.store.problems import DamagedError
from distcore.control.checks.description import describe
from distcore.control.store import Combine, first_to_differ
from distcore.errors import CheckpointError
from distcore.runtime import Runtime, span
from distcore.runtime.guards import Allow, guard_for
from distcore.runtime.parts import parts_of
from distcore.runtime.training.epochs import Resumable

ON_OWNER_THREAD = Allow.MANUAL | Allow.CLOSED
"""A manager may outlive its runtime, but no other thread may use it."""

_final_checks: "weakref.WeakKeyDictionary[Runtime, list[Callable[[], None]]]" = weakref.WeakKeyDictionary()


def save(rt: Runtime, path: Path, state: Any) -> None:
    """Save a nest of tensors, models, optimizers, generators and plain values. Every rank calls this.

    When it returns, the checkpoint is durable and has replaced any earlier one in the directory.
    """
    write(rt, path, state)


def save_async(rt: Runtime, path: Path, state: Any) -> PendingSave:
    """Like `save`, but return as soon as this rank's share has been copied.

    A failure is raised by the result's `wait` or else by the next save or load, or when the runtime closes.
    """
    return write_async(rt, path, state)


@span("checkpoint save")
def write(rt: Runtime, path: Path, state: Any, force: bool = False) -> None:
    """Do what `save` does. With `force`, it also replaces data that has no manifest."""
    group, framework = enter(rt, "checkpoint.save")
    store.write(group, path, contents_of(group, framework, rt.backend.name, state), force=force)


@span("checkpoint save")
def write_async(rt: Runtime, path: Path, state: Any, force: bool = False) -> PendingSave:
    """Do what `save_async` does, with `force` as for `write`."""
    group, framework = enter(rt, "checkpoint.save_async")
    contents = contents_of(group, framework, rt.backend.name, state)
    return PendingSave(rt, store.write_async(group, path, contents, force=force))


@span("checkpoint load")
def load(
    rt: Runtime,
    path: Path,
    like: Any,
    *,
    rename: Rename = None,
    transform: Mapping[str, Transform] | None = None,
    allow_missing: Patterns = False,
    allow_extra: Patterns = False,
    cast: bool = False,
    from_rank: int | None = None,
    flattened: Mapping[str, Mapping[str, int]] | None = None,
    transpose_kernel: Mapping[str, bool] | None = None,
) -> Any:
    """Return the saved state, laid out as `like`, whose mutable objects are updated in place.

    Every rank calls this. If it fails, `like` is as it was, unless the error says that it is partly loaded.

    The path is a checkpoint, or weights of safetensors, PyTorch, Orbax or Keras.

    Args:
        rename: From saved names, or their prefixes, to the target's; None leaves them out. Or a function.
        transform: From globs on the target's names to functions, which get the whole tensor as it was
            saved and return it as the target keeps it.
        allow_missing: True, or globs, for the parts of the target that may keep their values.
        allow_extra: True, or globs, for the parts of the checkpoint that may be left out.
        cast: Convert dtypes also where that may change values.
        from_rank: Where the saving ranks had different values, give all this one's.
        flattened: Between PyTorch and another framework, the layers that take in or give out a flattened
            image, with its channels: ``{"model.fc": {"in": 32}}``. An empty dict says that there are none.
        transpose_kernel: For kernels in a plain nest or another library's file, the transposed convolutions,
            with Flax's setting of that name: ``{"model.up": False}``. An empty dict says that there are none.
    """
    group, framework = enter(rt, "checkpoint.load")
    with contextlib.ExitStack() as resources:

        def prepare() -> Targets:
            options = LoadOptions(transform, bool(cast), from_rank, flattened, transpose_kernel)
            report, renamer = LoadReport(allow_missing, allow_extra), names.renamer(rename)
            reader = resources.enter_context(store.open_checkpoint(path))
            reader.check_files(group.rank, group.world_size)
            walk = Walk(framework, like)
            if reader.format != "distcore":
                reader = Translated(reader, renamer, walk, rt.backend.name)
                renamer, report.is_optional = names.renamer(None), reader.is_optional
            return Targets(group, walk, Saved(reader, renamer, rt.backend.name), report, options)

        targets = group.together(prepare)
        if group.reduce(targets.saved.reader.id, first_to_differ):
            raise CheckpointError(
                f"The ranks opened different checkpoints at {targets.saved.reader.path}. Give all the same "
                "directory, and let nothing save to it during the load."
            )
        state = loading.load(group, targets)
    for feed in targets.walk.containers.values():
        if isinstance(feed, Resumable) and (check := feed.final_check()):
            if rt not in _final_checks:
                parts_of(rt, "load").resources.push(lambda kind, *_: None if kind else check_epochs(rt))
            _final_checks.setdefault(rt, []).append(check)
    return state


def check_epochs(rt: Runtime) -> None:
    """At the end of a run, raise if a loop over a feed that was loaded may have lost an epoch."""
    for check in _final_checks.get(rt, ()):
        check()


def fingerprints(rt: Runtime, state: Any) -> dict[str, str]:
    """Return hashes of this rank's share of a state, for `compare`. Every rank calls this."""
    group, framework = enter(rt, "checkpoint.Manager.restore")
    contents = contents_of(group, framework, rt.backend.name, state)
    return group.together(lambda: Comparison(group, contents).fingerprints())


def compare(
    rt: Runtime, path: Path, state: Any, restored: Mapping[str, str] | None
) -> tuple[bool, list[str]]:
    """Return whether a state differs from a checkpoint, and the keys that it lacks. Every rank calls this.

    Any state differs from a damaged checkpoint. If loading the checkpoint converted it, `restored` has the
    `fingerprints` of the result.
    """
    group, framework = enter(rt, "checkpoint.Manager.finish")
    contents = contents_of(group, framework, rt.backend.name, state)

    def look() -> tuple[bool, list[str]]:
        comparison, lacking = Comparison(group, contents), []
        with contextlib.suppress(DamagedError), store.open_checkpoint(path) as reader:
            lacking = [] if group.rank else comparison.lacking(reader)
            return comparison.differs(reader if restored is None else restored), lacking
        return True, lacking

    differs, lacking = group.combine(look, lambda ranks: [any(x for x, _ in ranks.values()), ranks[0][1]])
    return differs, lacking


def read(path: Path) -> dict[str, np.ndarray]:
    """Return every tensor and number, whole, in the saver's names and layouts. It needs no job.

    What differed between the ranks comes once for each, as ``name@0``, ``name@1`` and so on.
    """
    pending.settle()
    with store.open_checkpoint(path) as reader:
        reader.check_files()
        reader.prefetch()
        found: dict[str, Any] = {key: reader.read(key) for key in reader.tensors if key not in reader.aliases}
        found |= {alias: found[key] for alias, key in reader.aliases.items()} | dict(reader.values)
        for key in reader.per_rank:
            found |= {f"{key}@{rank}": reader.read_rank(key, rank) for rank in range(reader.world_size)}
    numeric = (np.ndarray, bool, int, float)
    return {key: np.asarray(value) for key, value in found.items() if isinstance(value, numeric)}


def export_model(rt: Runtime, destination: Path, model: Any, **options: Any) -> list[str]:
    """Write a live model as a Hugging Face file or folder, and return the files. Every rank calls this.

    It goes through a temporary checkpoint beside the destination, so that no rank holds a whole tensor.
    The options are those of `export`. A folder gets a model of transformers as `save_pretrained` writes it.
    """
    group, framework = enter(rt, "checkpoint.export_model")
    chosen = group.together(lambda: exporting.ExportOptions(**options))
    translator = group.together(lambda: translators_in(Walk(framework, model)).get(chosen.select.rstrip(".")))
    scratch = group.ask_first(lambda: _beside(destination))
    try:
        save(rt, scratch, model)
        return group.ask_first(lambda: exporting.write(scratch, destination, chosen, translator))
    finally:
        if group.rank == 0:
            with contextlib.suppress(CheckpointError):
                cleanup.remove(open_folder(scratch))


def enter(rt: Runtime, action: str = "checkpoint") -> tuple[CheckpointGroup, Checkpoints]:
    """Wait for earlier saves, and return the ranks and the backend's checkpoint support."""
    parts = parts_of(rt, action)
    group = CheckpointGroup.of(rt.backend.job)
    group_of(rt, action).together(lambda: pending.settle(rt))
    return group, rt.backend.part("checkpoints")(parts.sharder.backend, parts.sharder)


def _beside(destination: Path) -> str:
    parent, name = open_folder(destination).split()
    return parent.locate(f"{name}.{uuid.uuid4().hex}.partial")


def agree(rt: Runtime, action: str, number: int) -> bool:
    """Compare a call and a number in one exchange. With the checks off, return False without one."""
    checker = parts_of(rt, action, ON_OWNER_THREAD).network.checker()
    if checker is None or not checker.lanes.checking:
        return False
    with checker.call(action) as call:
        call.adopt(describe(action))
        return call.agrees_on(number)


def group_of(rt: Runtime, action: str) -> CheckpointGroup:
    """Return the ranks. If one of them is in another call, an exchange raises a mismatch at once."""
    checker, job = parts_of(rt, action, Allow.ALWAYS).network.checker(), rt.backend.job
    guard = guard_for(action, ON_OWNER_THREAD)

    def reduce(value: Any, combine: Combine) -> Any:
        guard(rt)
        if checker is not None:
            checker.check(describe(action), traced=False)
        return job.reduce(value, combine)

    return attrs.evolve(CheckpointGroup.of(job), reduce=reduce)
