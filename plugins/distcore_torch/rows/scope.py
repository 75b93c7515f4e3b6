"""How the running thread treats batches at the moment."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from distcore_torch.rows.scalars import Scalars


@dataclasses.dataclass
class Watch:
    """What one call of a module has been seen to do."""

    module: Any
    row_wise: bool = True
    """Whether the call would have done the same with only this rank's rows, as ordinary tensors."""
    has_positions: bool = True
    """Whether the call may have been given a transformer's ``position_ids``."""
    made: list["weakref.ref[Any]"] = dataclasses.field(default_factory=list)
    """The batches and row counts that it has made. Any that outlive the call have been kept somewhere."""
    numbers: Scalars = dataclasses.field(default_factory=Scalars)
    """Those that have met its batches."""


class _Now(threading.local):
    local = False
    """Whether a batch stands for this rank's rows, as inside a row-wise module or `Runtime.per_rank`."""
    in_model = False
    """Whether a module of a distributed model is running."""
    in_rule = False
    """Whether a rule is running, whose ordinary tensors may be this rank's rows."""
    history: Any = None
    """That of the batches which the running operation or module makes. See `distcore_torch.rows.history`."""
    call: Any = None
    """The `history.Call` of the running module."""
    on_split: Callable[[Any], None] | None = None
    """Gets each whole tensor on which tensor parallelism is about to compute in parts."""
    last_shared: tuple[Any, ...] = ()
    """The latest input of a column-parallel layer in the running model, with what the layer got for it."""
    watch: Watch | None = None
    compiler: Any = None
    """The hook of torch.compile, while it is put aside for a module that runs on whole batches."""


now = _Now()
own_rows_uses = 0
"""How often the program has begun to work on a rank's own rows."""


def note_own_rows() -> None:
    """Count such a use. The ordinary tensors that come from it may differ between the ranks."""
    global own_rows_uses
    own_rows_uses += 1


def mixes_rows() -> None:
    """Note that the module being watched depends on the whole batch, or may."""
    if now.watch is not None:
        now.watch.row_wise = False


@contextlib.contextmanager
def per_rank() -> Iterator[None]:
    """See `Runtime.per_rank`."""
    mixes_rows()
    note_own_rows()
    before, now.local = now.local, True
    try:
        yield
    finally:
        now.local = before
