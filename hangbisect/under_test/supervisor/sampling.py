"""Snapshots of every process and thread: by py-spy where it can read them, and else by faulthandler's dumps."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import IO, Any, Callable, Sequence

from ..common.protocol import ProcessStacks, Snapshot, ThreadStack
from ..common.stopwatch import Stopwatch
from ..os import linux
from ..os.system import without_identity

_SAMPLING_SECONDS = 15.0
_MOST_AT_ONCE = 4
_MOST_PROCESSES = 64
_MOST_FRAMES = 96
_LONGEST_SYMBOL = 160
_NO_SAMPLER = "py-spy is not installed on that machine"
_NOT_PYTHON = re.compile("Failed to find (a )?python|No such (file|process)", re.IGNORECASE)
_DUMPED_THREAD = re.compile(r"^(?:Current thread|Thread) (0x[0-9a-f]+).*\n((?:  .*\n?)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)

Dump = Sequence[Any]  # py-spy's list of threads


def find_sampler(ours: str | None) -> str | None:
    beside_python = os.path.join(os.path.dirname(sys.executable), "py-spy")
    return next(filter(None, map(shutil.which, (ours or "py-spy", beside_python, "py-spy"))), None)


class Sampling:
    """py-spy at work on some processes. It pauses each for a moment, and changes nothing in it."""

    def __init__(self, sampler: str | None, tasks: Sequence[linux.Task]) -> None:
        # Read first, since a thread that has just been sampled is awake.
        self._before = [(task, _bare_threads(task.id)) for task in tasks[:_MOST_PROCESSES]]
        self.dumps: dict[int, Dump] = {}
        self.problem = "" if sampler else _NO_SAMPLER
        self._sampler = sampler or ""
        self._waiting = [(task.id, True) for task, _ in self._before if sampler]
        self._running: dict[subprocess.Popen[bytes], tuple[int, bool, IO[bytes]]] = {}
        self._stopwatch = Stopwatch()

    @property
    def own_pids(self) -> set[int]:
        return {spy.pid for spy in self._running}

    def advance(self) -> bool:
        """Whether it has ended."""
        for spy in [spy for spy in self._running if spy.poll() is not None]:
            self._collect(*self._running.pop(spy))
        if self._stopwatch.read() > _SAMPLING_SECONDS and (self._running or self._waiting):
            self.problem = f"py-spy did not answer in {_SAMPLING_SECONDS:g} s"
            self.cancel()
        while self._waiting and len(self._running) < _MOST_AT_ONCE:
            self._start(*self._waiting.pop(0))
        return not self._running

    def finish(self, idle: Callable[[], object]) -> Sampling:
        while not self.advance():
            idle()
        return self

    def snapshot(self) -> Snapshot:
        processes = []
        for task, bare in self._before:
            sampled = {thread["os_thread_id"]: thread for thread in self.dumps.get(task.id, ())}
            threads = tuple(_with_frames(bare[tid], sampled[tid]) if tid in sampled else bare[tid] for tid in bare)
            processes.append(
                ProcessStacks(task.id, state=task.state, parent=task.parent, name=task.name, threads=threads)
            )
        return Snapshot(tuple(process for process in processes if process.threads), self.problem)

    def cancel(self) -> None:
        for spy, (_, _, output) in self._running.items():
            spy.kill()
            output.close()
        self._running, self._waiting = {}, []

    def _start(self, pid: int, native: bool) -> None:
        output = tempfile.TemporaryFile()  # noqa: SIM115  (it is closed when it is collected)
        argv = [self._sampler, "dump", "--json", "--pid", str(pid), *["--native"] * native]
        try:
            spy = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            self._running[spy] = pid, native, output
        except OSError as error:
            self.problem = f"py-spy cannot be started: {error.strerror}"

    def _collect(self, pid: int, native: bool, output: IO[bytes]) -> None:
        with output:
            output.seek(0)
            said = output.read().decode(errors="replace")
        try:
            self.dumps[pid] = json.loads(said)
        except ValueError:
            if not _NOT_PYTHON.search(said) and native:
                self.problem = "py-spy: " + (said.strip().partition("\n")[0][:200] or "it gave no answer")
                self._waiting.append((pid, False))


def call_paths(dumps: dict[int, Dump]) -> dict[int, list[str]]:
    """Each thread's named frames, outermost first. Those in the system's libraries differ by mere chance."""
    system = re.compile(r"lib(c|m|pthread|gomp|cuda|hsa-runtime64)[.-]|vdso")

    def name(frame: dict[str, Any]) -> str:
        return f"{frame['name']}:{0 if frame['module'] else frame['line']}"

    return {
        thread["os_thread_id"]: [
            name(frame)
            for frame in reversed(thread["frames"])
            if not frame["name"].startswith("0x") and not system.search(frame["module"] or "")
        ]
        for dump in dumps.values()
        for thread in dump
    }


def _bare_threads(pid: int) -> dict[int, ThreadStack]:
    return {
        t.id: ThreadStack(t.name, state=t.state, wchan=linux.wait_channel(pid, t.id)) for t in linux.threads(pid)
    }


def _with_frames(thread: ThreadStack, sampled: dict[str, Any]) -> ThreadStack:
    frames = sampled["frames"]
    python = [_python_frame(f["filename"], f["line"], f["name"]) for f in frames if not f["module"]]
    native = [f"{f['name'][:_LONGEST_SYMBOL]} ({os.path.basename(f['module'])})" for f in frames if f["module"]]
    name = sampled["thread_name"] or thread.name
    return replace(
        thread, name=name, python=_both_ends(python), native=_both_ends(native), ident=sampled["thread_id"]
    )


def _python_frame(path: str, line: object, function: str) -> str:
    """py-spy puts a function's class before its name, and faulthandler does not."""
    return f"{without_identity(path)}:{line} in {function.rpartition('.')[2]}"


def _both_ends(frames: list[str]) -> tuple[str, ...]:
    half = _MOST_FRAMES // 2
    return tuple(frames if len(frames) <= _MOST_FRAMES else frames[:half] + frames[-half:])


def with_path_replaced(snapshot: Snapshot, path: str, name: str) -> Snapshot:
    def in_thread(thread: ThreadStack) -> ThreadStack:
        return replace(thread, python=tuple(frame.replace(without_identity(path), name) for frame in thread.python))

    return replace(
        snapshot, processes=tuple(replace(p, threads=tuple(map(in_thread, p.threads))) for p in snapshot.processes)
    )


def with_dumped_stacks(process: ProcessStacks, dump: str) -> ProcessStacks:
    """faulthandler names no thread, and lists the main one last."""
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
