"""Narration and live progress on stderr, and the result on stdout."""

import json
import os
import re
import shutil
import sys
import textwrap
import threading
import time
from pathlib import Path
from typing import TextIO

from hangbisect.cli.options import FORMS, Values
from hangbisect.model.errors import UsageError
from hangbisect.model.observer import Observer, Progress
from hangbisect.model.results import Comparison, Result, to_json
from hangbisect.report import formatting, terminal
from hangbisect.report.junit import junit_xml
from hangbisect.report.next_step import why_stopped
from hangbisect.report.plot import require_matplotlib
from hangbisect.report.traced import is_for_a_vendor
from hangbisect.store import folder, result_files
from hangbisect.under_test.os import this_process
from hangbisect.under_test.os.interface import STDERR

_ERASE_LINE = "\r\x1b[K"
# Where stderr is no terminal, progress gets a line of its own: at a new stage, or after a long silence.
_SECONDS_BETWEEN_STAGES, _LONGEST_SILENCE = 10, 60


def _discard(stream: TextIO) -> None:
    """Point a broken stream at the null device, or flushing it again at exit would change the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_out(text: str) -> None:
    """Print to stdout. It is not an error if the reader has gone, as `head` does."""
    try:
        print(text, flush=True)
    except OSError as error:
        _discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise UsageError(f"cannot write to stdout: {error.strerror}") from None


def _json_for_stdout(result: Result | Comparison) -> str:
    """Return JSON that is valid in any encoding: a pipe on Windows has a legacy code page."""
    return re.sub(r"[^\x00-\x7f]+", lambda letters: json.dumps(letters[0])[1:-1], to_json(result))


class Display:
    def __init__(self, values: Values) -> None:
        """Check the output options now, so that one which cannot work is refused before any hang is spent."""
        self._values = values
        self._lock = threading.Lock()
        self._live = False
        this_process.allow_escape_codes(STDERR)
        self._began = self._last_line = time.monotonic()
        self._logged_stage = ""
        self._shares_the_terminal = "program" in values or "run" in values  # shared with a program's own output
        if values.get("form") not in (None, *FORMS):
            raise UsageError(f"--format is {' or '.join(FORMS)}, not {values['form']!r}")
        if values.get("plot"):
            require_matplotlib()
        if values.get("junit") and Path(values["junit"]).is_dir():
            raise UsageError(f"--junit {values['junit']} is a folder")

    @property
    def observer(self) -> Observer:
        # With --json, stdout must hold nothing else.
        return Observer(self.note, self._progress, 2 if self._values.get("json") else 1, self._show_on_stderr)

    def note(self, text: str) -> None:
        prefix = f"[hangbisect {self._clock()}] " if self._shares_the_terminal else ""
        self._write(textwrap.indent(formatting.printable(text), prefix) + "\n", live=False)
        self._last_line = time.monotonic()

    def _clock(self) -> str:
        return "{}:{:02}".format(*divmod(int(time.monotonic() - self._began), 60))

    def _progress(self, now: Progress) -> None:
        totals = f"{now.stage or 'starting'}: {formatting.counted(now.probes, 'probe')}, {now.failures} failing"
        if sys.stderr.isatty():
            deadline = now.limit and f"{now.spent:.0f}/{now.limit:.3g} s"
            parts = (f"{self._clock()} {totals}", deadline, now.running, now.best and f"best {now.best}")
            line = " | ".join(part for part in parts if part).replace("\n", " ")
            self._write(formatting.printable(line)[: shutil.get_terminal_size().columns - 1], live=True)
            return
        silence = _LONGEST_SILENCE if now.stage == self._logged_stage else _SECONDS_BETWEEN_STAGES
        if time.monotonic() - self._last_line > silence:
            self._logged_stage = now.stage
            self.note(totals if self._shares_the_terminal else f"{self._clock()} {totals}")

    def _write(self, text: str, *, live: bool) -> None:
        # A terminal that has gone away must not end the search.
        with self._lock:
            try:
                sys.stderr.write((_ERASE_LINE if self._live else "") + text)
                sys.stderr.flush()
            except OSError:
                _discard(sys.stderr)
            self._live = live

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        self._write("", live=False)

    def write_extras(self, path: Path, result: Result | Comparison) -> None:
        if self._values.get("junit"):
            folder.write(Path(self._values["junit"]), junit_xml(result))
        if self._values.get("plot"):
            plot = result_files.write_plot(path, result)
            self.note(f"The plot is {plot}" if plot else "There is no finding to plot.")

    def finish(self, result: Result | Comparison) -> int:
        self._write("", live=False)
        as_json = self._values.get("json")
        if result.status == "untestable" or (as_json and result.status != "finished"):
            self.note(why_stopped(result))
        try:
            if self._values.get("form"):
                result_files.write_report(Path(result.run), result, self._values["form"])
            self.write_extras(Path(result.run), result)
        finally:
            # `doctor` has its facts even where nothing could be tested, and any command may have a cure for that.
            has_more = isinstance(result, Comparison) or result.findings or result.command == "doctor"
            if isinstance(result, Result) and result.command == "watch" and not as_json:
                self._after_a_watched_program(result)
            elif as_json or result.status != "untestable" or has_more:
                self._write("" if as_json or not sys.stderr.isatty() else "\n", live=False)
                self._show(_json_for_stdout(result) if as_json else terminal.render(result), result)
        return result.exit_code

    def _after_a_watched_program(self, result: Result) -> None:
        """Show the result of `watch` on stderr, unless the program passed or had an error of its own.

        Stdout is left to the program.
        """
        is_its_own = result.verdict in (None, "pass", "error", "unsupported") and not is_for_a_vendor(result)
        if result.known_issues or not is_its_own:
            self._show_on_stderr(result)

    def _show_on_stderr(self, result: Result) -> None:
        self._write(f"\n[hangbisect {self._clock()}]\n{terminal.render(result)}\n", live=False)

    def _show(self, text: str, result: Result | Comparison) -> None:
        """Print the result. If that fails, say so and keep the exit code, since the run's folder has it all."""
        try:
            print_out(text)
        except UsageError as error:
            self.note(f"Error: {error}. The result is in {result.run}.")
