"""Snapshots of every process and thread: by py-spy where it can read them, and else by faulthandler's dumps."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import groupby, zip_longest
from typing import IO, Any, Callable, Collection, Mapping, Sequence

from ..common.frame_paths import frame_path
from ..common.identity import without_identity
from ..common.protocol import ProcessStacks, Snapshot, ThreadStack
from ..common.stopwatch import Stopwatch
from ..os import processes, starting
from ..os.interface import Task
from . import lock_files

_SAMPLING_SECONDS = 15.0
_MOST_AT_ONCE = 4
MOST_PROCESSES = 64
_MOST_TORN_READS = 4
_MOST_FRAMES = 96
_LONGEST_SYMBOL = 160
_NO_SAMPLER = "py-spy is not installed on that machine"
_NOT_PYTHON = re.compile("Failed to find (a )?python|No such (file|process)", re.IGNORECASE)
_DUMPED_THREAD = re.compile(r"^(?:Current thread|Thread) (0x[0-9a-f]+).*\n((?:  .*\n?)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)

Dump = Sequence[Any]  # py-spy's list of threads
_NATIVE, _PYTHON_ONLY, _LOCALS, _NO_PAUSE = ("--native",), (), ("-ll",), ("--nonblocking",)  # py-spy's options


def find_sampler(ours: str | None) -> str | None:
    beside_python = os.path.join(os.path.dirname(sys.executable), "py-spy")
    return next(filter(None, map(shutil.which, (ours or "py-spy", beside_python, "py-spy"))), None)


class Sampling:
    """One round of py-spy on some processes, in the background. None is paused if that would lose its data."""

    def __init__(self, sampler: str | None, tasks: Sequence[Task], *, native: bool = True) -> None:
        """Prepare to sample these processes. Without `native` stacks, none is paused."""
        # Read first, since a thread that has just been sampled is awake.
        self._before = [(task, _bare_threads(task.id)) for task in tasks[:MOST_PROCESSES]]
        self.dumps: dict[int, Dump] = {}
        self.problem = "" if sampler else _NO_SAMPLER
        self._sampler = sampler or ""
        self._polled_locks: dict[int, str | None] = {}  # by thread
        self._torn: Counter[int] = Counter()  # how many reads were inconsistent, by pid
        # py-spy would wait for a thread that is in a driver, and keep the others paused all that time.
        self._in_a_driver = {
            task.id for task, bare in self._before if any(thread.state == "D" for thread in bare.values())
        }
        self._waiting: list[tuple[int, tuple[str, ...]]] = [
            (task.id, _NATIVE if native else _NO_PAUSE) for task, _ in self._before if sampler
        ]
        self._running: dict[subprocess.Popen[bytes], tuple[int, tuple[str, ...], IO[bytes]]] = {}
        self._stopwatch = Stopwatch()

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def advance(self) -> bool:
        """Collect the dumps that are ready and start the next. Return whether all are done."""
        for spy in [spy for spy in self._running if spy.poll() is not None]:
            self._collect(*self._running.pop(spy))
        if self._stopwatch.read() > _SAMPLING_SECONDS and (self._running or self._waiting):
            self.problem = f"py-spy did not answer in {_SAMPLING_SECONDS:g} s"
            # The symbols of a large library may take that long, and the Python stacks need none.
            slow = [
                pid for pid, options, _ in self._running.values() if options == _NATIVE and pid not in self.dumps
            ]
            self.cancel()
            self._waiting, self._stopwatch = [(pid, _NO_PAUSE) for pid in slow], Stopwatch()
        while self._waiting and len(self._running) < _MOST_AT_ONCE:
            self._start(*self._waiting.pop(0))
        return not self._running

    def finish(self, idle: Callable[[], object]) -> Sampling:
        while not self.advance():
            idle()
        return self

    def add_native_stacks(self, refusals: Mapping[int, str]) -> Sampling:
        """Start a second round that adds native stacks. `refusals` say why some pids are not to be paused.

        One of each group of processes with equal stacks comes first, in case the time runs out.
        """
        alike: dict[str, list[int]] = {}
        for pid, dump in self.dumps.items():
            if pid in refusals:
                self._note_no_pause(pid, refusals[pid])
            else:
                alike.setdefault(repr(sorted(call_paths(dump).values())), []).append(pid)
        self._waiting = [(pid, _NATIVE) for turn in zip_longest(*alike.values()) for pid in turn if pid]
        self._stopwatch = Stopwatch()
        return self

    def thread_ids(self, pid: int) -> list[int]:
        """Return the ids of a process's threads, in the order of the snapshot."""
        return next(list(bare) for task, bare in self._before if task.id == pid)

    def unexplained_sleepers(self) -> dict[int, Dump]:
        """Return, by pid, the dumps of the threads that sleep with no wait channel to say why."""
        found: dict[int, Dump] = {}
        for task, bare in self._before:
            asleep = {tid for tid, thread in bare.items() if thread.state == "S" and not thread.wchan}
            if sleepers := [thread for thread in self.dumps.get(task.id, ()) if thread["os_thread_id"] in asleep]:
                found[task.id] = sleepers
        return found

    def snapshot(self, at_locks: Collection[int] = ()) -> Snapshot:
        """Return what was sampled. `at_locks` are the threads whose line is known to take a lock."""
        found = []
        for task, bare in self._before:
            sampled = {thread["os_thread_id"]: thread for thread in self.dumps.get(task.id, ())}
            threads = tuple(
                _with_frames(
                    replace(thread, is_at_a_lock=tid in at_locks), sampled[tid], self._polled_locks.get(tid)
                )
                if tid in sampled
                else thread
                for tid, thread in bare.items()
            )
            found.append(
                ProcessStacks(task.id, state=task.state, parent=task.parent, name=task.name, threads=threads)
            )
        return Snapshot(tuple(process for process in found if process.threads), self.problem)

    def cancel(self) -> None:
        for spy, (_, _, output) in self._running.items():
            spy.kill()
            output.close()
        self._running, self._waiting = {}, []

    def _note_no_pause(self, pid: int, reason: str) -> None:
        self.problem = self.problem or f"process {pid} was not paused for them, since {reason}"

    def _start(self, pid: int, options: tuple[str, ...]) -> None:
        if options != _NO_PAUSE and pid in self._in_a_driver:
            options = _NO_PAUSE
            self._note_no_pause(pid, "a thread of it is in the kernel")
        elif options != _NO_PAUSE and processes.effect_of_a_pause(pid) == "cuts a transfer short":
            options = _NO_PAUSE
            self._note_no_pause(pid, "that would cut short a write or a read")
        output = tempfile.TemporaryFile()  # noqa: SIM115  (it is closed when it is collected)
        argv = [self._sampler, "dump", "--json", "--pid", str(pid), *options]
        try:
            self._running[starting.start_helper(argv, output, pauses=pid)] = pid, options, output
        except OSError as error:
            self.problem = f"py-spy cannot be started: {error.strerror}"

    def _collect(self, pid: int, options: tuple[str, ...], output: IO[bytes]) -> None:
        with output:
            output.seek(0)
            printed = output.read().decode(errors="replace")
        try:
            dump = json.loads(printed)
        except ValueError:
            if _NOT_PYTHON.search(printed) or options == _LOCALS:
                return
            if options == _NO_PAUSE and self._torn[pid] < _MOST_TORN_READS:  # a stack that moves is often misread
                self._torn[pid] += 1
                self._waiting.append((pid, _NO_PAUSE))
                return
            self.problem = "py-spy: " + (printed.strip().partition("\n")[0][:200] or "it gave no answer")
            if options == _NATIVE:
                self._waiting.append((pid, _PYTHON_ONLY))
            return
        for frame in (frame for thread in dump for frame in thread["frames"] if frame["filename"] == "?"):
            frame["module"] = frame["module"] or "?"  # native, in a file that py-spy could not open
        if options == _NO_PAUSE and dump and dump[-1]["os_thread_id"] is None:  # before Python 3.11
            for thread in dump if pid not in self._in_a_driver else ():
                thread["os_thread_id"] = processes.thread_with_ident(pid, thread["thread_id"])
            dump[-1]["os_thread_id"] = dump[-1]["os_thread_id"] or pid  # the main thread comes last
        polling = {t["os_thread_id"]: t["frames"] for t in dump if lock_files.is_polling(t["frames"])}
        if options == _LOCALS:
            self._polled_locks.update(
                {thread: lock_files.polled_path(frames) for thread, frames in polling.items()}
            )
            return
        self.dumps[pid] = dump
        if polling and options != _NO_PAUSE:
            self._waiting.append((pid, _LOCALS))


def call_paths(dump: Dump) -> dict[int, list[str]]:
    """Return each thread's named frames, outermost first, without system libraries', which vary by chance."""
    system = re.compile(
        r"lib(c|m|pthread|gomp|cuda|hsa-runtime64)[.-]|vdso|(?i:ntdll|kernel32|kernelbase|ucrtbase|win32u|nvcuda)"
    )

    def name(frame: dict[str, Any]) -> str:
        return f"{frame['name']}:{0 if frame['module'] else frame['line']}"

    return {
        thread["os_thread_id"]: [
            name(frame)
            for frame in reversed(thread["frames"])
            if not frame["name"].startswith("0x") and not system.search(frame["module"] or "")
        ]
        for thread in dump
    }


def _bare_threads(pid: int) -> dict[int, ThreadStack]:
    """Return what the system says of each thread, with no frames yet."""
    found = {}
    for thread in processes.threads(pid):
        stack = ThreadStack(thread.name, state=thread.state, wchan=processes.wait_channel(pid, thread.id))
        if lock := processes.awaited_lock(pid, thread.id):
            stack = replace(stack, lock_file=without_identity(lock.path), lock_holder=lock.holder)
        found[thread.id] = stack
    return found


def _with_frames(thread: ThreadStack, sampled: dict[str, Any], polled_lock: str | None) -> ThreadStack:
    frames = sampled["frames"]
    python = [_python_frame(f["filename"], f["line"], f["name"]) for f in frames if not f["module"]]
    native = [frame for frame, _ in groupby(_native_frame(f["name"], f["module"]) for f in frames if f["module"])]
    name = sampled["thread_name"] or thread.name
    if polled_lock:
        thread = replace(thread, lock_file=without_identity(polled_lock))
    return replace(
        thread, name=name, python=_both_ends(python), native=_both_ends(native), ident=sampled["thread_id"]
    )


def _native_frame(symbol: str, library: str) -> str:
    """Format a native frame without its bare address, which differs between processes at the same place."""
    return f"{'?' if symbol.startswith('0x') else symbol[:_LONGEST_SYMBOL]} ({os.path.basename(library)})"


def _python_frame(path: str, line: object, function: str) -> str:
    """Format a frame, without the class that py-spy puts before a function's name and faulthandler does not."""
    return f"{without_identity(frame_path(path))}:{line} in {function.rpartition('.')[2]}"


def _both_ends(frames: list[str]) -> tuple[str, ...]:
    half = _MOST_FRAMES // 2
    return tuple(frames if len(frames) <= _MOST_FRAMES else frames[:half] + frames[-half:])


def with_path_replaced(snapshot: Snapshot, path: str, name: str) -> Snapshot:
    shown = without_identity(frame_path(path))

    def in_thread(thread: ThreadStack) -> ThreadStack:
        return replace(thread, python=tuple(frame.replace(shown, name) for frame in thread.python))

    return replace(
        snapshot, processes=tuple(replace(p, threads=tuple(map(in_thread, p.threads))) for p in snapshot.processes)
    )


def with_dumped_stacks(process: ProcessStacks, dump: str) -> ProcessStacks:
    """Return the process with the stacks of faulthandler's dump, which lists the main thread last."""
    found = _DUMPED_THREAD.findall(dump)[::-1]
    threads = [
        ThreadStack(
            f"Thread {ident}",
            _both_ends([_python_frame(*frame) for frame in _DUMPED_FRAME.findall(frames)]),
            ident=int(ident, 16),
        )
        for ident, frames in found
    ]
    if not threads:
        return process
    main = replace(process.threads[0], name="MainThread", python=threads[0].python, ident=threads[0].ident)
    return replace(process, threads=(main, *threads[1:]))
