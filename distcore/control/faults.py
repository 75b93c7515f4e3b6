"""What ranks report about themselves, and the diagnoses that are made from the reports."""

import traceback
from collections.abc import Iterable, Mapping, Sequence

import attrs

from distcore import activity
from distcore.errors import CommunicationError, CommunicationTimeoutError, MismatchError

_MAX_LISTED = 8


@attrs.frozen
class Status:
    """Where a rank is."""

    place: str
    """A source line of the program or, if the rank waits, the call and its source line."""
    last: str = ""
    """The last collective that it finished, with the source line."""
    awaited: Sequence[int] | None = None
    """The ranks of the call that it waits in, where empty means all. None if it is not waiting."""
    seconds: float = 0.0
    """For how long it has waited."""
    left: bool = False


@attrs.frozen
class Fault:
    """Why a job cannot go on."""

    text: str
    culprits: Sequence[int] = ()
    late: bool = False
    lost: bool = False
    """Whether the culprits are dead or out of reach, and not merely failing or late."""
    mismatch: bool = False

    def error(self, more: str = "") -> CommunicationError:
        """Return a new error with this fault's text."""
        if self.mismatch:
            return MismatchError(self.text)
        return (CommunicationTimeoutError if self.late else CommunicationError)(f"{self.text} {more}".strip())


def died(rank: int) -> Fault:
    """Return the fault of a rank whose connections closed before it had said that it was leaving."""
    text = f"Rank {rank} has died: it was killed or it crashed. See its output for the cause."
    return Fault(text, [rank], lost=True)


def unreachable(ranks: Sequence[int], host: str, observer: int) -> Fault:
    """Return the fault of the ranks on a host whose kernel no longer answers."""
    return Fault(
        f"{_name(ranks)} cannot be reached from rank {observer}: the host {host} is down, or the network "
        "to it is cut.",
        ranks,
        lost=True,
    )


def failed(rank: int, error: BaseException) -> Fault:
    """Return the fault of a rank that an exception has ended."""
    where = f" at {line}" if (line := _line_of(error)) else ""
    if isinstance(error, KeyboardInterrupt):
        return Fault(f"Rank {rank} was interrupted{where}.", [rank])
    if isinstance(error, SystemExit):
        return Fault(f"Rank {rank} called sys.exit({error.code!r:.200}){where}.", [rank])
    return Fault(f"Rank {rank} failed{where} with {summary(error):.500}".rstrip(".:") + ".", [rank])


def exited_early(gone: Mapping[int, Status]) -> Fault:
    """Return the fault of ranks that exited without an error while others still needed them."""
    ranks = sorted(gone)
    last = gone[ranks[0]].last
    after = f" The last collective of rank {ranks[0]} was {last}." if last else ""
    return Fault(
        f"{_name(ranks)} left the job while others still had calls to make.{after} Check that every rank "
        "takes the same number of steps.",
        ranks,
    )


def summary(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


@attrs.frozen
class Snapshot:
    """The statuses that one waiting rank got when it polled all ranks."""

    rank: int
    size: int
    answers: Mapping[int, Status]
    """By rank, its own included."""

    def involved(self) -> list[int]:
        """Return the ranks that this one waits for, those that they wait for, and so on."""
        found, unvisited = {self.rank}, [self.rank]
        while unvisited and len(found) < self.size:
            status = self.answers.get(unvisited.pop())
            if status is not None and status.awaited is not None:
                new = set(status.awaited or range(self.size)) - found
                found |= new
                unvisited += new
        return sorted(found)

    def gone(self) -> dict[int, Status]:
        """Return those involved that have left."""
        answers = self.answers
        return {rank: answers[rank] for rank in self.involved() if rank in answers and answers[rank].left}

    def stragglers(self) -> list[int]:
        """Return those involved that are neither waiting nor gone."""
        answers = self.answers
        return [
            rank
            for rank in self.involved()
            if rank not in answers or (answers[rank].awaited is None and not answers[rank].left)
        ]

    def is_lowest_to_wait(self, seconds: float) -> bool:
        """Whether no lower rank has waited for this long."""
        return all(rank >= self.rank or status.seconds < seconds for rank, status in self.answers.items())

    def describe(self, seconds: float) -> str:
        """Return a message that says which ranks this one waits for, and where they are."""
        opening = f"Rank {self.rank} has waited {seconds:g} s in {self.answers[self.rank].place}"
        if stragglers := self.stragglers():
            return " ".join([f"{opening}, for {_name(stragglers).lower()}.", *self._location(stragglers)])
        others = [rank for rank in self.involved() if rank != self.rank]
        return " ".join([f"{opening}, and no rank is on its way.", *self._location(others)])

    def timeout_fault(self, seconds: float) -> Fault:
        """Return the fault for a wait that has timed out."""
        if stragglers := self.stragglers():
            remedy = "If it is only slow, give dc.init a longer timeout."
            return Fault(
                f"{_name(stragglers)} did not arrive in time. {self.describe(seconds)} {remedy}",
                stragglers,
                True,
            )
        if gone := self.gone():
            return exited_early(gone)
        if not seconds:
            return Fault(
                f"The framework's collective timed out on rank {self.rank}, which had hardly waited. A pause "
                "of the job that is longer than the timeout does that, and so may an earlier failure in this "
                "process. Start the job again, after a pause with a longer timeout for dc.init.",
                late=True,
            )
        remedy = "Check that all make the same calls in the same order."
        return Fault(f"The ranks wait for each other. {self.describe(seconds)} {remedy}", late=True)

    def _location(self, ranks: Iterable[int]) -> list[str]:
        alike: dict[str, list[int]] = {}
        for rank in ranks:
            alike.setdefault(_location(self.answers.get(rank)), []).append(rank)
        return [f"{_name(some)}: {text}." for text, some in list(alike.items())[:_MAX_LISTED]]


def _location(status: Status | None) -> str:
    if status is None:
        return "no answer, so stopped, out of reach, or in a long call that holds the GIL"
    now = (
        "left the job"
        if status.left
        else f"{'at' if status.awaited is None else 'waiting in'} {status.place}"
    )
    return f"{now}, after {status.last}" if status.last else now


def _name(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _MAX_LISTED} more" if len(ranks) > _MAX_LISTED else ""
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MAX_LISTED]))}{more}"


def _line_of(error: BaseException) -> str:
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [place for place in places if activity.is_user_code(place[0])] or places
    return f"{places[-1][0]}:{places[-1][1]}" if places else ""
