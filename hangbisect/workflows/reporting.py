"""A result, written into its folder as JSON, a report and a plot. Nothing is run."""

from pathlib import Path

from hangbisect.report.markdown import Form, bug_report
from hangbisect.report.plot import plot_png, require_matplotlib
from hangbisect.results import Comparison, Result, to_json
from hangbisect.store import folder
from hangbisect.store.journal import read_history

PLOT = "plot.png"


def write_result(path: Path, result: Result | Comparison) -> None:
    folder.write(path / folder.RESULT, to_json(result) + "\n")
    write_report(path, result, "rocm")


def write_report(path: Path, result: Result | Comparison, form: Form) -> str:
    text = bug_report(result, form)
    folder.write(path / folder.REPORT, text)
    return text


def write_plot(path: Path, found: Result | Comparison) -> Path | None:
    """None if there is no finding with probes to draw."""
    require_matplotlib()
    result = found.first_bad_result if isinstance(found, Comparison) else found
    findings = [finding for finding in result.findings if finding.probe_ids] if result else []
    if not findings:
        return None
    history = read_history(path)
    probes = [
        [(history.starts[n].case, history.outcomes[n]) for n in finding.probe_ids if n in history.outcomes]
        for finding in findings
    ]
    folder.write(path / PLOT, plot_png(findings, probes))
    return path / PLOT
