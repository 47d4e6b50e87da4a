"""Finds what is stuck in a running program: the threads and queues that are held up with no work to explain it."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from hangbisect.diagnosis import frames, rank_stacks, stuck_queues, waits
from hangbisect.diagnosis.thread_status import SeenThread, Status
from hangbisect.under_test.common.gpu_state import GpuQueue
from hangbisect.under_test.common.motion import ProcessMotion
from hangbisect.under_test.common.protocol import ProcessStacks

WAITS_OF_A_RANK = (Status.ON_THE_GPU, Status.ON_PEERS)


@dataclass(frozen=True, eq=False)
class SeenProcess:
    stacks: ProcessStacks
    motion: ProcessMotion
    threads: tuple[SeenThread, ...]
    queues: tuple[GpuQueue, ...]
    rank: ProcessStacks | None  # the rank that it belongs to: itself or its nearest ancestor that is one

    @property
    def has_a_moving_queue(self) -> bool:
        return any(queue.moving for queue in self.queues)

    @property
    def works(self) -> bool:
        return self.has_a_moving_queue or any(seen.status is Status.WORKS for seen in self.threads)


@dataclass(frozen=True)
class Holdups:
    threads: tuple[SeenThread, ...] = ()
    queues: tuple[GpuQueue, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.threads or self.queues)

    @property
    def identities(self) -> set[Hashable]:
        """A key for each stuck thread and queue, which is the same in the next observation unless it has moved."""
        return {*map(_identity, self.threads), *((q.host, q.pid, q.address, q.read) for q in self.queues)}


def _identity(seen: SeenThread) -> Hashable:
    stack = tuple(frame for frame in seen.thread.python if not frames.is_plumbing(frame))
    return seen.process.host, seen.motion.id, stack


def find(program: Sequence[SeenProcess]) -> Holdups:
    """Return what is stuck in one program: a tree of processes, or all the trees of a distributed job."""
    ranks = [process for process in program if process.stacks is process.rank]
    one_serves = any(rank.threads[0].status is Status.SERVES for rank in ranks)
    is_waited_for = len(ranks) > 1 and (one_serves or bool(working_ranks(program)))
    queues = [queue for process in program for queue in _stuck_queues(process)]
    threads = _having(program, Status.FROZEN)
    if is_waited_for:  # the other ranks may be in a collective, for as long as that one takes
        waiting = {(process.stacks.host, process.stacks.pid) for process in program if process.rank}
        queues = [q for q in queues if (q.host, q.pid) not in waiting or stuck_queues.needs_no_peer(q)]
        program = [process for process in program if not process.rank]
    for process in program:
        if not process.has_a_moving_queue:
            threads += _having([process], *WAITS_OF_A_RANK)
    if not is_waited_for and not any(process.works for process in _apart_from_waiting_ranks(program)):
        threads += _blocked(program) + _on_locks(program)
        threads = threads or _deadlocked(program) or _left_behind(ranks)
    return Holdups(tuple(threads), tuple(queues))


def working_ranks(program: Sequence[SeenProcess]) -> list[SeenProcess]:
    """Return the working processes of the ranks that are not waiting for the GPU or for other ranks."""
    return [process for process in _apart_from_waiting_ranks(program) if process.rank and process.works]


def _apart_from_waiting_ranks(program: Sequence[SeenProcess]) -> list[SeenProcess]:
    """Return the processes without the waiting ranks and their workers, whose activity cannot end that wait."""
    waiting = {
        id(process.stacks)
        for process in program
        if process.stacks is process.rank
        and not process.has_a_moving_queue
        and (_waits(process.threads[0]) or any(_stuck_queues(process)))
    }
    return [process for process in program if id(process.rank) not in waiting]


def _waits(main: SeenThread) -> bool:
    return main.status in WAITS_OF_A_RANK or main.may_be_spinning


def _having(processes: Sequence[SeenProcess], *statuses: Status) -> list[SeenThread]:
    return [seen for process in processes for seen in process.threads if seen.status in statuses]


def _stuck_queues(process: SeenProcess) -> Iterator[GpuQueue]:
    """Yield the process's stuck queues.

    While another queue moves, a barrier or an unawaited kernel is not stuck.
    """
    is_awaited = bool(_having([process], Status.ON_THE_GPU))
    for queue in process.queues:
        if queue.is_stuck and (
            not process.has_a_moving_queue or (is_awaited and stuck_queues.needs_no_peer(queue))
        ):
            yield queue


def _blocked(program: Sequence[SeenProcess]) -> list[SeenThread]:
    """Return the threads that are blocked in their work. A pipe may be full because its reader is only slow."""
    has_a_slow_reader = any(
        process.threads[0].status is Status.IDLE and process.threads[0].has_run for process in program
    )
    blocked = _having(program, Status.BLOCKED)
    return [seen for seen in blocked if not (has_a_slow_reader and seen.doing.verb == waits.TO_WRITE)]


def _on_locks(program: Sequence[SeenProcess]) -> list[SeenThread]:
    """Return the threads that are blocked on locks, except in a function that other threads are getting through.

    A server's workers may wait for requests on a lock.
    """
    awake = (seen for process in program for seen in process.threads if seen.has_run)
    taking_turns = {function for seen in awake for function in _users_functions(seen)}
    blocked = [
        s for s in _having(program, Status.ON_A_LOCK) if not taking_turns.intersection(_users_functions(s)[:1])
    ]
    is_one_place = len({seen.doing.line for seen in blocked}) == 1
    return [] if is_one_place and _having(program, Status.SERVES) else blocked


def _users_functions(seen: SeenThread) -> list[tuple[str, str]]:
    """Return the file and name of each of the user's functions on the thread's stack, innermost first.

    A module's top-level lines are left out.
    """
    stack = filter(frames.is_users, frames.of_its_own(seen.thread.python))
    functions = ((frames.line_of(frame).rpartition(":")[0], frame.rpartition(" in ")[2]) for frame in stack)
    return [(path, name) for path, name in functions if name != "<module>"]


def _left_behind(ranks: Sequence[SeenProcess]) -> list[SeenThread]:
    """Return the ranks' main threads if most ranks are stopped at one line and the others elsewhere.

    That is how a barrier of an unknown kind looks, such as one made of sockets or files.
    """
    places = rank_stacks.places([rank.stacks for rank in ranks])
    is_split = len(places) > 1 and len(places[-1]) > len(ranks) / 2
    return [rank.threads[0] for rank in ranks] if is_split else []


def _deadlocked(program: Sequence[SeenProcess]) -> list[SeenThread]:
    """Return the main threads, if every thread waits for another and nothing outside could wake any."""
    root = program[0].stacks if program else None
    if root is None or _having(program, Status.IDLE, Status.SERVES) or rank_stacks.is_a_rank(root):
        return []
    stack = root.threads[0].python
    is_a_worker = frames.of_its_own(stack) != frames.without_ours(stack)  # a worker whose parent was not observed
    return [] if is_a_worker else [seen for seen in _having(program, Status.PARKED) if seen.is_main]
