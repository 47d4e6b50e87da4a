"""The ranks of a distributed program: their table, and who waits for whom."""

from collections.abc import Callable, Mapping

from hangbisect.diagnosis import endings, frames
from hangbisect.diagnosis.recording import Ended, Recording
from hangbisect.model.results import LastCollective, RankRow
from hangbisect.under_test.common.protocol import ProcessStacks
from hangbisect.under_test.common.ranks import Collective, Rank, absent_from, first_difference, is_outside_torch

MainActivity = Callable[[ProcessStacks], tuple[str, str | None]]


def rows(recording: Recording) -> tuple[RankRow, ...]:
    return tuple(_row(number, rank, recording) for number, rank in recording.ranks.items())


def _row(number: int, rank: Rank, recording: Recording) -> RankRow:
    cause = endings.cause_of_death(recording, rank.pid)
    if not rank.collectives:
        return RankRow(number, 0, None, cause)
    last = rank.collectives[-1]
    # A rank may die before it has noticed that its last collective ended.
    pending = last.pending and not cause and all(event.pid != rank.pid for event in recording.events(Ended))
    return RankRow(number, last.number, LastCollective(last.op, last.shape, _line(last), pending), cause)


def _line(collective: Collective) -> str | None:
    return next(reversed(collective.lines), None)


def _named(collective: Collective) -> str:
    line = _line(collective)
    shape = f" ({collective.shape})" if collective.shape else ""
    return f"{collective.op} #{collective.number}{shape}{f' at {frames.short(line)}' if line else ''}"


def disagreement(recording: Recording) -> tuple[str, str | None] | None:
    """Return a sentence on the first collective that the ranks began differently, and its line."""
    turn = first_difference(recording.ranks)
    if turn is None:
        return None
    one = turn[0]
    other = next(collective for collective in turn if collective.signature != one.signature)
    return (
        f"the ranks disagree: rank {one.rank} began {_named(one)}, where rank {other.rank} began {_named(other)}",
        _line(one),
    )


def who_waits(
    recording: Recording, alive: Mapping[int, ProcessStacks], main_activity: MainActivity
) -> tuple[str, str | None] | None:
    """Return a sentence on which rank waits for which, and the line.

    None unless a live rank waits in a collective.
    """
    ranks = recording.ranks
    has_lost_one = any(rank.pid not in alive for rank in ranks.values())
    may_wait = {pid for pid, process in alive.items() if has_lost_one or not is_outside_torch(process)}
    waiting = [rank.waits_in for rank in ranks.values() if rank.waits_in and rank.pid in may_wait]
    if not waiting:
        return None
    if differing := disagreement(recording):
        return differing
    first = min(waiting, key=lambda collective: collective.began)
    absent = absent_from(first, ranks)
    if absent:
        return _waiting_for(first, absent, recording, alive, main_activity)
    if first.op in ("send", "recv"):
        return None
    who = f"all {len(waiting)} ranks are" if len(waiting) == len(first.members) else f"rank {first.rank} is"
    return f"{who} in {_named(first)}, which has not ended", _line(first)


def _waiting_for(
    first: Collective,
    absent: list[int],
    recording: Recording,
    alive: Mapping[int, ProcessStacks],
    main_activity: MainActivity,
) -> tuple[str, str | None]:
    ranks = recording.ranks
    gone = [number for number in absent if number in ranks and ranks[number].pid not in alive]
    late = (gone or absent)[0]
    waits = f"rank {first.rank} waits in {_named(first)}, which rank {late} never began"
    if late not in ranks:
        return f"{waits}: that rank is not on this machine", _line(first)
    pid, other = ranks[late].pid, ranks[late].waits_in
    if gone:
        return f"{waits}: it has ended ({endings.cause_of_death(recording, pid) or 'with no message'})", _line(
            first
        )
    if other and not is_outside_torch(alive[pid]):
        which = "its own" if other.op in ("send", "recv") else "another group's"
        return f"{waits}: it waits in {which} {_named(other)}", _line(first)
    where, line = main_activity(alive[pid])
    return f"{waits}: it {where}", line or _line(first)
