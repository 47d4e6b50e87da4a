"""Threads and worker processes that have died, and that a stalled program may still be waiting for."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangbisect.diagnosis import endings, frames
from hangbisect.diagnosis.recording import Recording, ThreadDied, UncaughtError, WorkerBegan
from hangbisect.under_test.common.protocol import ProcessStacks
from hangbisect.under_test.os import exits

# A snapshot with this many processes may have left some out.
_FULL_SNAPSHOT = 64


class Death(NamedTuple):
    description: str
    line: str | None  # the user's own line in its traceback
    time: float


def latest_death(processes: Sequence[ProcessStacks], recording: Recording) -> Death | None:
    """Return the most recent death of a worker, or of a thread in a process that is still alive."""
    alive = {process.pid for process in processes if process.state != "Z"}
    deaths = [
        *(_of_a_thread(death) for death in recording.events(ThreadDied) if death.pid in alive),
        *_of_workers(alive, recording, has_seen_all=len(processes) < _FULL_SNAPSHOT),
    ]
    return max(deaths, key=lambda death: death.time, default=None) or _missing_pool_thread(processes)


def _users_line(death: UncaughtError | None) -> str | None:
    return next(filter(frames.is_users, death.lines), None) if death else None


def _of_a_thread(death: ThreadDied) -> Death:
    line = _users_line(death)
    return Death(f"{death.who} has died of {death.message}{frames.at(line)}", line, death.time)


def _of_workers(alive: set[int], recording: Recording, *, has_seen_all: bool) -> Iterator[Death]:
    for began in recording.events(WorkerBegan):
        pid = began.pid
        error, status = endings.uncaught_error(recording, pid), endings.exit_status(recording, pid)
        is_gone = pid not in alive and (has_seen_all or error is not None or status is not None)
        if not is_gone or endings.was_asked_to_stop(recording, pid):
            continue
        line = _users_line(error) or endings.crashed_at(recording, pid)
        if error:
            how = f"has died of {error.message}"
        elif killed_by := exits.crash_name(status or 0):
            how = f"was killed by {killed_by}"
        elif reason := endings.crash_reason(recording, pid):
            how = f"has crashed ({reason})"
        elif status:
            how = f"has ended with exit code {status}"
        elif endings.exiting_at(recording, pid) is None:
            how = "has died without an exception, as when it is killed"
        else:
            continue
        yield Death(f"worker {pid} {how}{frames.at(line)}", line, error.time if error else began.time)


def _missing_pool_thread(processes: Sequence[ProcessStacks]) -> Death | None:
    """Detect from the stacks alone a pool whose result thread has died, in case no tracer saw the exception."""
    for process in processes:
        own = (frame for thread in process.threads for frame in frames.of_its_own(thread.python))
        pool_frames = [frame for frame in own if "multiprocessing/pool.py:" in frame]
        functions = [frame.rpartition(" in ")[2] for frame in pool_frames]
        if functions.count("_handle_results") < functions.count("_handle_workers"):
            return Death("the pool's result thread has died", None, 0.0)
    return None
