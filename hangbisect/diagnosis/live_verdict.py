"""The verdict on running processes, from one observation of each machine: stuck, busy or idle, and where."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from hangbisect.diagnosis import frames, holdups, rank_stacks, stall, stuck_queues, waits
from hangbisect.diagnosis.holdups import Holdups, SeenProcess
from hangbisect.diagnosis.thread_status import SeenThread, Status, at_rest
from hangbisect.model.results import Stall, StallState
from hangbisect.under_test.common.protocol import Observed, ProcessStacks, Snapshot

_ORDER: tuple[StallState, ...] = ("stuck", "busy", "idle")
_MOST_OTHER_PROGRAMS = 3
_ONE_CALL = "It stayed on one line for the whole look, which a long computation and a loop without end both do."


class LiveVerdict(NamedTuple):
    stall: Stall
    notes: tuple[str, ...]
    identities: set[Hashable]  # a key for each stuck thread and queue
    host: str | None  # the host of the process to look at first


class _OfAProgram(NamedTuple):
    state: StallState
    summary: str
    line: str | None
    first: ProcessStacks
    notes: tuple[str, ...] = ()


def judge(looks: Sequence[Observed]) -> LiveVerdict:
    """Return the verdict on the program that is worst off, with a note on each other one.

    At least one of the observations must contain a process.
    """
    programs = _programs(looks, suspects_the_worst=False)
    found = [holdups.find(program) for program in programs]
    worst, *others = sorted(map(_of_a_program, programs, found), key=lambda one: _ORDER.index(one.state))
    notes = [f"Pid {other.first.pid} is {other.state}: {other.summary}." for other in others]
    if len(notes) > _MOST_OTHER_PROGRAMS:
        notes[_MOST_OTHER_PROGRAMS:] = [f"And {len(notes) - _MOST_OTHER_PROGRAMS} more programs."]
    if left_out := sum(look.left_out for look in looks):
        notes.append(f"There were {left_out} more processes, which were not read.")
    processes = [process for program in programs for process in program]
    own = next(look for look in looks if look.host == worst.first.host and look.snapshot.processes)
    states = [look.snapshot.gpu for look in looks if look.snapshot.gpu]
    whole = Stall(
        worst.summary,
        worst.line,
        tuple(process.stacks for process in processes),
        next(filter(None, (look.snapshot.problem for look in looks)), ""),
        silent_for=own.seconds if worst.state == "stuck" else 0.0,
        state=worst.state,
        queues=tuple(queue for process in processes for queue in process.queues),
        cards=own.snapshot.gpu.cards if own.snapshot.gpu else (),
        evicted_ms=own.snapshot.gpu.evicted_ms if own.snapshot.gpu else {},
        queue_problems=tuple(problem for state in states for problem in state.problems),
    )
    identities = {identity for each in found for identity in each.identities}
    return LiveVerdict(whole, (*worst.notes, *notes), identities, worst.first.host)


def suspects(look: Observed) -> set[Hashable]:
    """Return a key for each thread and queue that may be stuck, judging by an observation without native stacks."""
    programs = _programs([look], suspects_the_worst=True)
    return {identity for program in programs for identity in holdups.find(program).identities}


def _programs(looks: Sequence[Observed], *, suspects_the_worst: bool) -> list[list[SeenProcess]]:
    """Group the processes into programs: by process tree, joining the trees whose ranks belong to one job."""
    programs: dict[Hashable, list[SeenProcess]] = {}
    known: set[Hashable] = set()  # two launchers may lead to one machine
    for look in looks:
        for tree in _trees(look, suspects_the_worst):
            root = tree[0].stacks
            name = (root.host, root.pid, root.parent, tuple(process.stacks.rank for process in tree))
            jobs = (process.motion.job for process in tree if process.stacks is process.rank)
            if name not in known:
                programs.setdefault(next(jobs, name), []).extend(tree)
            known.add(name)
    return list(programs.values())


def _trees(look: Observed, suspects_the_worst: bool) -> Iterator[list[SeenProcess]]:
    roots: dict[int, int] = {}
    members: dict[int, list[ProcessStacks]] = {}
    for process in look.snapshot.processes:
        roots[process.pid] = roots.get(process.parent, process.pid)
        members.setdefault(roots[process.pid], []).append(process)
    motions = {motion.pid: motion for motion in look.motion}
    queues = look.snapshot.gpu.queues if look.snapshot.gpu else ()
    for tree in members.values():
        seen: dict[int, SeenProcess] = {}
        for process in stall.with_roles([at_rest(process, motions[process.pid]) for process in tree]):
            motion, parent = motions[process.pid], seen.get(process.parent)
            threads = tuple(
                SeenThread(process, thread, motion, its_own, look.seconds, suspects_the_worst)
                for thread, its_own in zip(process.threads, motion.threads, strict=True)
            )
            rank = process if rank_stacks.is_a_rank(process) else parent.rank if parent else None
            own_queues = tuple(queue for queue in queues if queue.pid == process.pid)
            seen[process.pid] = SeenProcess(process, motion, threads, own_queues, rank)
        yield list(seen.values())


def _of_a_program(program: Sequence[SeenProcess], found: Holdups) -> _OfAProgram:
    if found:
        return _stuck(program, found)
    if working := holdups.working_ranks(program) or [process for process in program if process.works]:
        return _busy(program, working)
    idle = stall.diagnose(Snapshot(tuple(process.stacks for process in program)))
    return _OfAProgram("idle", idle.summary, idle.line, program[0].stacks)


def _stuck(program: Sequence[SeenProcess], found: Holdups) -> _OfAProgram:
    stacks = [process.stacks for process in program]
    queue = next(iter(stuck_queues.most_telling(found.queues)), None)
    owner = next((p for p in stacks if queue and (p.host, p.pid) == (queue.host, queue.pid)), None)
    ranks = rank_stacks.difference(stacks) or rank_stacks.same_place(stacks)
    notes = _unseen_ranks(program)
    frozen = [seen for seen in found.threads if seen.status is Status.FROZEN]
    if ranks and not frozen and not (queue and stuck_queues.needs_no_peer(queue)):
        return _OfAProgram("stuck", *ranks, rank_stacks.places(stacks)[0][0], notes)
    held = frozen or [seen for seen in found.threads if seen.process is owner or owner is None]
    if not held:
        assert owner is not None
        line = waits.doing(owner.threads[0], is_main=True).line
        summary = f"the GPU finishes none of the work of {stall.who(owner)}" + (
            f", which is{frames.at(line)}" if line else ""
        )
        return _OfAProgram("stuck", "; ".join([summary, *(ranks or ())[:1]]), line, owner, notes)
    if any(seen.status in (Status.FROZEN, Status.ON_THE_GPU) for seen in held):
        summary, line = stall.of_one(*_most_telling(held))
    else:
        whole = stall.diagnose(Snapshot(tuple(map(_without_side_work, program))))
        summary, line = whole.summary, whole.line
    return _OfAProgram("stuck", "; ".join([summary, *(ranks or ())[:1]]), line, held[0].process, notes)


def _most_telling(held: Sequence[SeenThread]) -> tuple[ProcessStacks, int]:
    seen = max(held, key=lambda one: (one.doing.interest, one.doing.is_users_line, one.is_main))
    return seen.process, seen.process.threads.index(seen.thread)


def _without_side_work(process: SeenProcess) -> ProcessStacks:
    """Return the process's stacks, emptied for side threads that ran: a monitor is not what the rest waits for."""
    threads = (
        dataclasses.replace(seen.thread, python=())
        if not seen.is_main and seen.has_run and seen.status in (Status.IDLE, Status.SERVES, Status.WORKS)
        else seen.thread
        for seen in process.threads
    )
    return dataclasses.replace(process.stacks, threads=tuple(threads))


def _unseen_ranks(program: Sequence[SeenProcess]) -> tuple[str, ...]:
    size = max(process.motion.world_size or 0 for process in program)
    missing = sorted(set(range(size)) - {process.stacks.rank for process in program})
    if not missing:
        return ()
    return (
        f"Not seen, of {size} ranks: {rank_stacks.ranges(missing)}. They have ended, or are on other machines.",
    )


def _busy(program: Sequence[SeenProcess], working: Sequence[SeenProcess]) -> _OfAProgram:
    threads = [seen for process in working for seen in process.threads if seen.status is Status.WORKS]
    if on_the_gpu := next((process for process in working if process.has_a_moving_queue), None):
        process, line, notes = on_the_gpu.stacks, on_the_gpu.threads[0].doing.line, []
        summary = f"the GPU gets through the work of {stall.who(process)}"
    else:
        seen = max(threads, key=lambda one: (one.doing.is_users_line, one.is_busy, one.is_main))
        process, line = seen.process, seen.doing.line
        is_in_one_call = not seen.launches_work and all(one.only_spins for one in threads)
        verb = "is compiling" if seen.doing.is_compiling else "is working"
        summary = f"{stall.who(process)} {verb}{frames.at(line)}"
        notes = [_ONE_CALL] if is_in_one_call else []
    waiting = [p for p in program if p.stacks is p.rank and p.threads[0].status in holdups.WAITS_OF_A_RANK]
    if waiting := [one for one in waiting if not one.has_a_moving_queue]:
        count = "another rank waits" if len(waiting) == 1 else f"{len(waiting)} ranks wait"
        summary += f"; {count}{frames.at(waiting[0].threads[0].doing.line)}"
    return _OfAProgram("busy", summary, line, process, tuple(notes))
