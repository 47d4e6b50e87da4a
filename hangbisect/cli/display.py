"""Narration and live progress on stderr, and the result on stdout."""

import contextlib
import shutil
import sys
import threading
from pathlib import Path

from hangbisect.cli.options import FORMS, Values
from hangbisect.errors import UsageError
from hangbisect.report import terminal, words
from hangbisect.report.junit import junit_xml
from hangbisect.report.plot import require_matplotlib
from hangbisect.results import Comparison, Result, to_json
from hangbisect.store import folder
from hangbisect.workflows import reporting
from hangbisect.workflows.run import Observer, Progress

_ERASE_LINE = "\r\x1b[K"


class Display:
    def __init__(self, values: Values) -> None:
        """Whatever would keep the result from being written is refused now, before any hang is spent."""
        self._values = values
        self._lock = threading.Lock()
        self._live = False
        if values.get("form") not in (None, *FORMS):
            raise UsageError(f"--format is {' or '.join(FORMS)}, not {values['form']!r}")
        if values.get("plot"):
            require_matplotlib()
        if values.get("junit") and Path(values["junit"]).is_dir():
            raise UsageError(f"--junit {values['junit']} is a folder")

    @property
    def observer(self) -> Observer:
        # With --json, stdout must hold nothing else.
        return Observer(self.note, self._progress, program_stdout=2 if self._values.get("json") else 1)

    def note(self, text: str) -> None:
        self._write(words.printable(text) + "\n", live=False)

    def _progress(self, now: Progress) -> None:
        if not sys.stderr.isatty():
            return
        clock = f"{now.spent:.1f}/{now.limit:.3g} s in {now.phase}" if now.limit else "starting"
        parts = (
            f"{now.probes} probes, {now.failures} failing",
            clock,
            now.best and f"best {now.best}",
            now.running,
        )
        line = " | ".join(filter(None, parts)).replace("\n", " ")
        self._write(words.printable(line)[: shutil.get_terminal_size().columns - 1], live=True)

    def _write(self, text: str, *, live: bool) -> None:
        # A terminal that has gone away must not end the search.
        with self._lock, contextlib.suppress(OSError):
            sys.stderr.write((_ERASE_LINE if self._live else "") + text)
            sys.stderr.flush()
            self._live = live

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        self._write("", live=False)

    def write_extras(self, path: Path, result: Result | Comparison) -> None:
        if self._values.get("junit"):
            folder.write(Path(self._values["junit"]), junit_xml(result))
        if self._values.get("plot"):
            plot = reporting.write_plot(path, result)
            self.note(f"The plot is {plot}" if plot else "There is no finding to plot.")

    def finish(self, result: Result | Comparison) -> int:
        self._write("", live=False)
        as_json = self._values.get("json")
        if result.status == "untestable" or (as_json and result.status != "finished"):
            self.note(terminal.ending(result))
        try:
            if self._values.get("form"):
                reporting.write_report(Path(result.run), result, self._values["form"])
            self.write_extras(Path(result.run), result)
        finally:
            if as_json or result.status != "untestable":
                print(to_json(result) if as_json else terminal.render(result))
        return result.exit_code
