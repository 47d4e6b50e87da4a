"""Recording how each process and thread of the program ends, since its exit status shows only one of them."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from typing import Any, Callable, Sequence

from ..common import ring, secrets, trace_files
from ..common.frame_paths import frame_path
from ..os import exits, this_process
from .signal_handlers import uninterrupted

_LONGEST_TEXT = 4000
_MOST_LINES = 30
# The supervisor ends the wait sooner, at the op's deadline. This bounds it if the supervisor has gone.
_LONGEST_WAIT_AT_EXIT = 600.0


class ExitRecorder:
    def __init__(self, folder: str) -> None:
        # Gets the root cause of an uncaught error.
        self.before: Callable[[BaseException], None] = lambda error: None
        self._folder = folder
        self._logged: BaseException | None = None
        self._is_worker = False
        self._log("endingslogged")
        self._hook_exceptions()
        this_process.on_signal_sent(self._log_signal)
        this_process.on_child_failed(lambda child, status: self._log("reaped", child=child, status=status))
        this_process.before_exec_ends_us(lambda: self._log("replaced"))
        self._hook_the_end_of_threads()
        atexit.register(self._at_exit)

    def hook_workers(self, module: Any) -> None:
        """Record how processes of `multiprocessing` end. They call neither `sys.excepthook` nor exit handlers."""
        real = module.BaseProcess._bootstrap

        def run(real_run: Callable[[], None]) -> None:
            try:
                real_run()
            except BaseException as error:
                # torch's workers turn their exception into an exit.
                self._log_death(error.__context__ if isinstance(error, SystemExit) and error.code else error)
                raise

        @functools.wraps(real)
        def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            self._is_worker = True
            self._log("workerbegan")
            process.run = functools.partial(run, process.run)  # a subclass may have overridden `run`
            status = real(process, *args, **kwargs)
            self._log("exiting")
            return status

        module.BaseProcess._bootstrap = bootstrap

    def hook_pools(self, module: Any) -> None:
        """Record the exception that ends a pool's result thread, which the pool swallows, and then hangs."""
        real = module.Pool._handle_results

        def receive(real_receive: Callable[[], Any]) -> Any:
            try:
                return real_receive()
            except (OSError, EOFError) as error:
                if getattr(threading.current_thread(), "_state", None) == module.RUN:
                    self._log_thread_death(error, "the pool's result thread")
                raise

        @functools.wraps(real)
        def handle_results(queue: Any, real_receive: Callable[[], Any], *args: Any) -> None:
            real(queue, functools.partial(receive, real_receive), *args)

        module.Pool._handle_results = staticmethod(handle_results)

    def hook_pytest(self, watched: Sequence[str], runner: Any) -> None:
        """Record the exception of the first test that fails, as the cause of the failing exit that follows.

        A watched test is recorded when it passes, since a remedy may make pytest skip it.
        """
        is_unexpected = runner.check_interactive_exception

        def check(call: Any, report: Any) -> Any:
            has_failed = is_unexpected(call, report)
            if report.passed and report.when in ("call", "collect") and report.nodeid in watched:
                self._log("completed", call={"op": report.nodeid})
            if has_failed and self._logged is None:
                self._log("failedtest", test=report.nodeid)
                error = call.excinfo.value
                # pytest wraps what a test file raises on its import.
                self._log_death(error.__cause__ if type(error).__name__ == "CollectError" else error)
            return has_failed

        runner.check_interactive_exception = check

    def _log(self, event: str, **fields: Any) -> None:
        uninterrupted(self._write, event, fields)

    def _write(self, event: str, fields: dict[str, Any]) -> None:
        with contextlib.suppress(Exception):  # this may be called while Python is shutting down
            trace_files.log_event(self._folder, event, needed=False, **fields)

    def _hook_exceptions(self) -> None:
        print_for_process, print_for_thread = sys.excepthook, threading.excepthook

        def on_process_error(kind: Any, error: BaseException, frames: Any) -> None:
            self._log_death(error)
            print_for_process(kind, error, frames)

        def on_thread_error(uncaught: Any) -> None:
            if isinstance(uncaught.exc_value, Exception):
                self._log_thread_death(uncaught.exc_value, f"thread {threading.current_thread().name}")
            print_for_thread(uncaught)

        sys.excepthook, threading.excepthook = on_process_error, on_thread_error

    def _log_signal(self, target: int, number: int) -> None:
        """Record that the program ends a process on purpose."""
        if exits.is_request_to_stop(number) or exits.is_kill(number):
            self._log("signalled", target=target, number=number)

    def _hook_the_end_of_threads(self) -> None:
        """Wait for ops in flight once Python has joined its threads, before exit handlers unload kernels."""
        join_threads = threading._shutdown  # type: ignore[attr-defined]

        def shutdown() -> None:
            join_threads()
            self._await_ops_in_flight()

        threading._shutdown = shutdown  # type: ignore[attr-defined]

    def _at_exit(self) -> None:
        # In case the program has replaced the hook. pytest sets `last_value` too, to errors that it has caught.
        error = getattr(sys, "last_value", None)
        if error is not None and error.__traceback__ and error.__traceback__.tb_frame.f_back is None:
            self._log_death(error)
        self._log("exiting")
        if "torch" in sys.modules and not self._is_worker:
            this_process.save_exit_code(os.path.join(self._folder, f"{trace_files.STATUS}{os.getpid()}"))

    def _await_ops_in_flight(self) -> None:
        """Wait until the ops that daemon threads are running have ended, or reached their deadline.

        There is no other way to tell an op that is stuck from one that the exit merely cuts short.
        """
        give_up_at = time.monotonic() + _LONGEST_WAIT_AT_EXIT
        awaited = self._ops_in_flight() if threading.active_count() > 1 else set()
        while awaited and time.monotonic() < give_up_at:
            time.sleep(0.02)
            awaited &= self._ops_in_flight()

    def _ops_in_flight(self) -> set[int]:
        """Return the numbers of this process's ops that have a deadline and have not ended."""
        path = os.path.join(self._folder, f"{trace_files.OPS}{os.getpid()}")
        with contextlib.suppress(OSError), open(path, "rb") as file:
            slots = ring.slots(file.read(), only=ring.IN_FLIGHT)
            return {slot.number for slot in slots if "behind" not in slot.record}
        return set()

    def _log_death(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and error is not self._logged:
            self._logged = error
            trace_files.log_event(self._folder, "died", **self._described(error))

    def _log_thread_death(self, error: BaseException, who: str) -> None:
        self._log("threaddied", who=who, ident=threading.get_ident(), **self._described(error))

    def _described(self, error: BaseException) -> dict[str, Any]:
        """Return the fields of an event about an uncaught exception."""
        causes = _chain(error, lambda link: link.__cause__)
        self.before(causes[-1])
        handled = _chain(causes[-1], lambda link: link.__cause__ or link.__context__)[1:]
        frames = traceback.walk_tb(error.__traceback__)
        lines = [f"{frame_path(frame.f_code.co_filename)}:{line}" for frame, line in frames]
        hide = secrets.of_this_process().hide
        return {
            "words": _text(error).partition("\n")[0][:500],
            "whole": "\n".join(map(_text, causes)),
            "while_handling": "\n".join(map(_text, handled)),
            "lines": [hide(line) for line in reversed(lines[-_MOST_LINES:])],
        }


def _chain(error: BaseException, previous: Callable[[BaseException], BaseException | None]) -> list[BaseException]:
    chain = [error]
    while (link := previous(chain[-1])) is not None and link not in chain:
        chain.append(link)
    return chain


def _text(error: BaseException) -> str:
    """Return the error's type and message.

    A long one keeps both ends, since a worker's error follows its traceback.
    """
    try:
        message = str(error)
    except Exception:  # the program's own __str__
        message = ""
    text = secrets.of_this_process().hide(f"{type(error).__name__}: {message}").strip()
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else text[:half] + text[-half:]
