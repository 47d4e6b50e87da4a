"""What a stalled program is waiting for, in one sentence and one line."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangbisect.diagnosis import dead_workers, frames, rank_stacks, rank_table, suspect, waits
from hangbisect.diagnosis.recording import Began, Recording
from hangbisect.diagnosis.waits import Doing, Interest
from hangbisect.model.call import Call, spelled_call
from hangbisect.model.results import Stall
from hangbisect.under_test.common import ring, trace_files
from hangbisect.under_test.common.gpu_state import GpuState
from hangbisect.under_test.common.protocol import ProcessStacks, Snapshot, ThreadStack

# A program that has finished an op this recently is not silent.
_JUST_NOW = 1.0
_LEAST_ROUNDS_OF_A_LOOP = 8
_ROLES = (
    (r"data/_utils/worker\.py:\d+ in _worker_loop", "DataLoader worker"),
    (r"_inductor/compile_worker/", "compile worker"),
    (
        r"distributed/(run|launch)\.py:|accelerate/commands/|spawn\.py:\d+ in start_processes",
        "launcher",
    ),
    (r"multiprocessing/(resource_tracker|forkserver)\.py:\d+ in main$", "helper of multiprocessing"),
)
_COMPILERS = re.compile(r"cc1|g\+\+|gcc|clang|ptxas|nvcc|hipcc|ninja|^(as|ld|lld)$")


class _Candidate(NamedTuple):
    process: ProcessStacks
    thread: ThreadStack
    doing: Doing

    @property
    def is_main_thread(self) -> bool:
        return self.thread is self.process.threads[0]


def diagnose(snapshot: Snapshot, recording: Recording | None = None, stuck_op: Call | None = None) -> Stall:
    """Say what a stalled program is waiting for. Without a recording, the stacks are all that is used."""
    recording = recording or Recording()
    processes = tuple(map(_without_our_threads, with_roles(snapshot.processes, recording)))
    summary, line = (
        (stuck_op and _of_an_op(stuck_op, processes, recording))
        or _of_collectives(processes, recording)
        or _of_a_loop(snapshot, recording, processes)
        or _of_threads(processes, recording)
    )
    found = Stall(summary, line, processes, snapshot.problem, round(snapshot.silent_for, 1))
    return found.with_gpu(snapshot.gpu or GpuState())


def _of_collectives(processes: tuple[ProcessStacks, ...], recording: Recording) -> tuple[str, str | None] | None:
    found = rank_table.who_waits(recording, {process.pid: process for process in processes}, _main_activity)
    if found and rank_stacks.share_the_users_line(processes) and (differing := rank_stacks.difference(processes)):
        return f"{differing[0]}; {found[0]}", found[1]  # the one line that they share tells least
    return found


def of_one(process: ProcessStacks, thread: int) -> tuple[str, str | None]:
    """Return a sentence on what the thread with this index is doing, and its line."""
    candidate = _Candidate(
        process, process.threads[thread], waits.doing(process.threads[thread], is_main=not thread)
    )
    return f"{_name_of(candidate)} {_activity(candidate.doing)}", candidate.doing.line


def with_roles(processes: Sequence[ProcessStacks], recording: Recording | None = None) -> list[ProcessStacks]:
    """Return the processes of one program with their ranks and roles filled in."""
    recording = recording or Recording()
    return [_with_role(process, recording, is_first=process is processes[0]) for process in processes]


def _with_role(process: ProcessStacks, recording: Recording, *, is_first: bool) -> ProcessStacks:
    rank = process.rank if process.rank is not None else recording.rank_of(process.pid)
    stack = frames.of_its_own(process.threads[0].python)
    known = (role for pattern, role in _ROLES if any(re.search(pattern, frame) for frame in stack))
    plain = "program" if is_first else "child"
    plain = "compiler" if _COMPILERS.search(process.name) else plain
    role = f"rank {rank}" if rank is not None else next(known, plain)
    return dataclasses.replace(process, rank=rank, role=role)


def _without_our_threads(process: ProcessStacks) -> ProcessStacks:
    main, *others = process.threads
    threads = (main, *(thread for thread in others if not thread.name.startswith("hangbisect")))
    own = tuple(dataclasses.replace(thread, python=frames.without_ours(thread.python)) for thread in threads)
    return dataclasses.replace(process, threads=own)


def who(process: ProcessStacks) -> str:
    if process.role == "program":
        return "the program"
    return rank_stacks.name_of(process) if process.rank is not None else f"{process.role} {process.pid}"


def _main_activity(process: ProcessStacks) -> tuple[str, str | None]:
    """Return what the process's main thread is doing, and its line."""
    doing = waits.doing(process.threads[0], is_main=True)
    return _activity(doing), doing.line


def _activity(doing: Doing) -> str:
    return f"{doing.verb}{frames.at(doing.line)}{doing.stage}"


def _of_an_op(
    call: Call, processes: tuple[ProcessStacks, ...], recording: Recording
) -> tuple[str, str | None] | None:
    process = next((process for process in processes if process.pid == call.pid), None)
    subject = who(process) if process else "the program"
    if call.op == trace_files.IMPORT:
        line = _main_activity(process)[1] if process else None
        return f"{subject} is stuck at import of torch{frames.at(line)}", line
    if call.op == trace_files.UNSEEN:
        return f"{subject} waits for {unseen_work(call)}", call.own_line
    return (
        f"{subject} is stuck in {spelled_call(call)}{frames.at(call.own_line)}{_fork_note(call.pid, recording)}",
        call.own_line,
    )


def unseen_work(call: Call) -> str:
    before = f"between {frames.short(call.after[0])} and" if call.after else "before"
    return f"GPU work that is no torch op, launched {before} {frames.short(call.own_line or 'the next op')}"


def _fork_note(pid: int, recording: Recording) -> str:
    began = next((event for event in reversed(recording.events(Began)) if event.pid == pid), None)
    if not began or not began.forked_beside:
        return ""
    return f"; it was forked while other threads ran ({', '.join(began.forked_beside)})"


def _of_a_loop(
    snapshot: Snapshot, recording: Recording, processes: tuple[ProcessStacks, ...]
) -> tuple[str, str | None] | None:
    alive = {process.pid: process for process in processes}
    rings = [
        calls for pid, calls in recording.rings.items() if pid in alive and calls and suspect.is_an_op(calls[-1])
    ]
    if not rings or snapshot.silent_for >= _JUST_NOW:
        return None
    calls = max(rings, key=lambda calls: calls[-1].began)
    process = alive[calls[-1].pid]
    running, line = _running(calls)
    side_thread = next((t for t in process.threads[1:] if t.ident and t.ident == calls[-1].thread), None)
    if side_thread is None:
        return f"{who(process)} {running}", line
    # It may be a mere monitor, beside a main thread that is stuck.
    main, (activity, main_line) = waits.doing(process.threads[0], is_main=True), _main_activity(process)
    if main.interest >= Interest.LOCKED:
        return f"{who(process)} {activity}; its thread {side_thread.name} {running}", main_line
    return f"thread {side_thread.name} of {who(process)} {running}; the main thread {activity}", line


def _running(calls: tuple[Call, ...]) -> tuple[str, str | None]:
    period = _period([(call.op, call.lines) for call in calls])
    if period is None:
        return f"is still running ops, the last{frames.at(calls[-1].own_line)}", calls[-1].own_line
    line = Counter(call.own_line for call in calls[-period:]).most_common(1)[0][0]
    return f"is in a loop that repeats the same {'op' if period == 1 else f'{period} ops'}{frames.at(line)}", line


def _period(steps: list[tuple[str, tuple[str, ...]]]) -> int | None:
    """Return the shortest period with which the later half of these ops repeats, or None."""
    recent = steps[len(steps) // 2 :]
    lengths = range(1, len(steps) // _LEAST_ROUNDS_OF_A_LOOP + 1)
    return next((length for length in lengths if recent[length:] == recent[:-length]), None)


def _candidates(processes: tuple[ProcessStacks, ...]) -> Iterator[_Candidate]:
    for process in processes:
        for thread in process.threads:
            is_main = thread is process.threads[0]
            if thread.python or is_main:
                yield _Candidate(process, thread, waits.doing(thread, is_main=is_main))


def _of_threads(processes: tuple[ProcessStacks, ...], recording: Recording) -> tuple[str, str | None]:
    """Name the thread most likely to be the cause, or the death or the ranks that explain the others' wait."""
    candidates = list(_candidates(processes))
    if not candidates:
        return "no process of the program could be seen", None
    first = max(candidates, key=lambda c: (c.doing.interest, c.doing.is_users_line, c.is_main_thread))
    main = next((c for c in candidates if c.doing.is_users_line or c.doing.stage), first)
    death = dead_workers.latest_death(processes, recording)
    only_waits = first.doing.interest <= Interest.WAITS
    if death and only_waits:
        return f"{death.description}; {_name_of(main)} {_activity(main.doing)}", death.line or main.doing.line
    ranks = rank_stacks.same_place(processes) or rank_stacks.difference(processes)
    if ranks and only_waits:
        return ranks
    summary, line = _of_one_thread(first, main, candidates, recording)
    return "; ".join(filter(None, [summary, death and death.description, ranks and ranks[0]])), line


def _name_of(candidate: _Candidate) -> str:
    owner = who(candidate.process)
    return owner if candidate.is_main_thread else f"thread {candidate.thread.name} of {owner}"


def _of_one_thread(
    first: _Candidate, main: _Candidate, candidates: list[_Candidate], recording: Recording
) -> tuple[str, str | None]:
    doing, pid = first.doing, first.process.pid
    alike = [c for c in candidates if c is not first and (c.doing, c.process.role) == (doing, first.process.role)]
    calls = recording.rings.get(pid, ())
    op = next((call for call in calls if call.state == ring.IN_FLIGHT and call.thread == first.thread.ident), None)
    activity = dataclasses.replace(doing, verb=f"is in {op.op}") if op and suspect.is_an_op(op) else doing
    summary = f"{_name_of(first)}{f' (and {len(alike)} more)' if alike else ''} {_activity(activity)}"
    if doing.interest == Interest.LOCKED:
        summary += _fork_note(pid, recording)
    if doing.interest == Interest.IN_THE_DRIVER and not op and calls and calls[-1].own_line:
        summary += f"; its last op had ended{frames.at(calls[-1].own_line)}"
    if main is not first and main not in alike and main.is_main_thread:
        summary += f"; {who(main.process)} {_activity(main.doing)}"
    return summary, doing.line if doing.is_users_line else main.doing.line or doing.line
