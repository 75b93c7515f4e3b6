"""Everything in which a checkpoint and its target disagree, as one error."""

from collections.abc import Callable

from distcore.checkpoint.state.names import Patterns, matcher
from distcore.errors import CheckpointError

_MAX_SHOWN = 20


class LoadReport:
    """Collects the disagreements that the caller has not allowed."""

    def __init__(self, allow_missing: Patterns, allow_extra: Patterns) -> None:
        self._allow_missing = matcher(allow_missing, "allow_missing")
        self._allow_extra = matcher(allow_extra, "allow_extra")
        self.is_optional: Callable[[str], bool] = lambda _: False
        """Whether a model's library lets its files lack a tensor."""
        self._missing: list[str] = []
        self._extra: list[str] = []
        self._misfits: list[str] = []

    def missing(self, name: str) -> None:
        """Note a part of the target that the checkpoint lacks."""
        if not (self._allow_missing(name) or self.is_optional(name)):
            self._missing.append(repr(name))

    def extra(self, name: str) -> None:
        """Note a part of the checkpoint that the target lacks."""
        if not self._allow_extra(name):
            self._extra.append(f"{name!r:.200}")

    def misfit(self, name: str, problem: object) -> None:
        """Note a part that both have, in forms that do not fit."""
        self._misfits.append(f"{name!r} {problem}")

    def check(self, path: str) -> None:
        """Raise if there is any."""
        sections = [
            (self._missing, "missing from the checkpoint", "use rename, or allow_missing to keep them"),
            (self._extra, "extra in the checkpoint", "use rename, or allow_extra to leave them out"),
            (self._misfits, "misshapen or of another type", "use transform, or cast=True for a dtype"),
        ]
        lines = []
        for found, what, remedy in sections:
            if found:
                lines += [f"{len(found)} {what} ({remedy}):", *(f"  {each}" for each in found[:_MAX_SHOWN])]
                lines += [f"  and {len(found) - _MAX_SHOWN} more"] if found[_MAX_SHOWN:] else []
        if lines:
            raise CheckpointError(
                "\n".join([f"{path} does not fit the state, so nothing was loaded.", *lines])
            )
