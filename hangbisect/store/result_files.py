"""Writes a result to its folder as JSON, a report and a plot, and reads it back. Nothing is run."""

from pathlib import Path
from typing import Any

import msgspec

from hangbisect.model.errors import UsageError
from hangbisect.model.results import SCHEMA, Comparison, Result, to_json
from hangbisect.report.markdown import Form, bug_report
from hangbisect.report.plot import plot_png, require_matplotlib
from hangbisect.store import folder, format_1
from hangbisect.store.journal import read_records
from hangbisect.store.records import End, Start
from hangbisect.under_test.common import trace_files

RESULT = "result.json"
REPORT = "report.md"
PLOT = "plot.png"


def write_result(path: Path, result: Result | Comparison) -> None:
    """Write result.json and report.md."""
    folder.write(path / RESULT, to_json(result) + "\n")
    write_report(path, result, "rocm")


def write_report(path: Path, result: Result | Comparison, form: Form) -> str:
    text = bug_report(result, form, has_saved_inputs=any(path.glob(f"trace*/{trace_files.INPUTS}*")))
    folder.write(path / REPORT, text)
    return text


def write_plot(path: Path, found: Result | Comparison) -> Path | None:
    """Write plot.png and return its path, or return None if no finding has probes to draw."""
    require_matplotlib()
    result = found.first_bad_result if isinstance(found, Comparison) else found
    findings = [finding for finding in result.findings if finding.probe_ids] if result else []
    if not findings:
        return None
    wanted = {probe for finding in findings for probe in finding.probe_ids}
    records = [
        record for record, _ in read_records(path) if isinstance(record, Start | End) and record.id in wanted
    ]
    cases = {record.id: record.case for record in records if isinstance(record, Start)}
    ends = {record.id: record.outcome for record in records if isinstance(record, End)}
    probes = [[(cases[n], ends[n]) for n in finding.probe_ids if n in ends] for finding in findings]
    folder.write(path / PLOT, plot_png(findings, probes))
    return path / PLOT


class _Schema(msgspec.Struct):
    schema: int


def read_result(run: Path) -> Result | Comparison:
    """Read the result.json in a run's folder, whichever release wrote it."""
    path = run / RESULT
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        schema = msgspec.convert(fields, _Schema).schema
        if schema > SCHEMA:
            raise UsageError(f"{path} has schema {schema}, from a later hangbisect: upgrade to open it")
        fields = format_1.with_version(fields)
        return msgspec.convert(fields, Comparison) if "targets" in fields else msgspec.convert(fields, Result)
    except OSError as error:
        hint = "; resume the run to get one" if (run / folder.JOURNAL).exists() else ""
        raise UsageError(f"{run} holds no result: {RESULT}: {error.strerror}{hint}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path}: {error}") from None
