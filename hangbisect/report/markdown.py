"""The bug report, under the field names of the ROCm or the PyTorch issue form."""

import re
import shlex
from collections.abc import Sequence
from typing import Literal

from tabulate import tabulate

from hangbisect.codegen.kinds import describe
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import FAILURES
from hangbisect.model.results import Comparison, Finding, Result, Trace
from hangbisect.ops import catalogue
from hangbisect.report import fix_result, formatting, stacks, traced
from hangbisect.report.machine_facts import environment_name, facts, operating_system, rocm_version
from hangbisect.report.shown_script import without_home
from hangbisect.under_test.common.identity import without_identity
from hangbisect.version import VERSION

Form = Literal["rocm", "pytorch"]

_MOST_ROWS = 200
_SAVED_INPUTS = (
    "**This run's folder holds saved inputs, which are the program's own data, just as it was.** "
    "Secrets are kept out of its other files."
)


def bug_report(found: Result | Comparison, form: Form = "rocm", *, has_saved_inputs: bool = False) -> str:
    """Return the text of report.md. Where nothing points at a vendor, it says so and has no form's fields."""
    preface = []
    if isinstance(found, Comparison):
        preface = [_table(*formatting.environments(found)), _text(formatting.first_bad(found))]
        tested = (target.result for target in reversed(found.targets) if not target.skipped)
        result = found.first_bad_result or next(tested, found.targets[-1].result)
    else:
        result = found
    problem = [*preface, *_problem(result), _SAVED_INPUTS if has_saved_inputs else None]
    steps = [block for finding in result.findings for block in _steps(finding)] or _steps_of_the_program(result)
    evidence = [block for finding in result.findings for block in _evidence(finding, result)]
    evidence += _evidence_of_the_program(result.trace, with_log=not result.findings) if result.trace else []
    machine = result.machine
    known = _fenced("\n".join(f"{name}: {text}" for name, text in facts(machine)))
    probes = formatting.counted(result.probes.total, "probe")
    credit = f"Written by hangbisect {VERSION} from {probes}, {result.probes.failing} failing."
    sections: dict[str, Sequence[str | None]]
    if why_not := _why_no_bug_report(result):
        title = _title(result)
        opening = f"This is no bug report: {why_not}."
        sections = {"What happened": [opening, *problem], "Details": [*steps, *evidence, known, credit]}
    elif form == "pytorch":
        title = _title(result)
        sections = {
            "🐛 Describe the bug": [*problem, *steps, *evidence, credit],
            "Versions": [known],
        }
    else:
        title = f"[Issue]: {_title(result)}"
        sections = {
            "Problem Description": problem,
            "Operating System": [_text(f"{operating_system(machine) or 'Unknown'}, kernel {machine.kernel}")],
            "CPU": [_text(machine.cpu or "Unknown")],
            "GPU": [
                _text(", ".join(filter(None, (machine.gpu, machine.true_target))) or "None was used or identified")
            ],
            "ROCm Version": [_text(rocm_version(machine))],
            "ROCm Component": [_component(result)],
            "Installation Method": [_text(machine.installation or "Not determined")],
            "Installed ROCm Packages / Versions": [_packages(machine)],
            "Steps to Reproduce": steps,
            "(Optional for Linux users) Output of /opt/rocm/bin/rocminfo --support": ["Not collected."],
            "Additional Information": [*evidence, known, credit],
        }
    blocks = [f"# {title}", *(block for name, body in sections.items() for block in (f"### {name}", *body))]
    return formatting.printable("\n\n".join(filter(None, blocks))) + "\n"


def _why_no_bug_report(result: Result) -> str | None:
    verdicts = {finding.verdict for finding in result.findings} | {result.verdict}
    if "unsupported" in verdicts and not verdicts & set(FAILURES):
        return "this environment does not support what was asked of it"
    return None if traced.is_for_a_vendor(result) else "nothing in it points at torch or at the GPU's software"


def _packages(machine: Machine) -> str:
    lines = [f"{name} {version}" for name, version in machine.packages.items()]
    return _fenced("\n".join(lines)) if lines else "None found."


def _title(result: Result) -> str:
    on = environment_name(result.machine)
    replayed = [finding for finding in result.findings if finding.repro]
    trace = result.trace
    if not replayed and trace and trace.verdict and trace.verdict in FAILURES:
        subject = trace.suspect.call[:120] if trace.suspect else "a traced program"
        return _text(f"{trace.verdict.capitalize().replace('Nan', 'NaN')} in {subject} on {on}")
    if not replayed:
        return _text(f"{'No failure found' if result.exit_code == 0 else 'No repro'} on {on}")
    first = replayed[0]
    return _text(f"{first.verdict.capitalize()} in {describe(first.smallest)[:120]} on {on}")


def _problem(result: Result) -> list[str | None]:
    blocks: list[str | None] = []
    if result.status != "finished":
        blocks.append(f"This run is not finished: {_text(result.reason or result.status)}.")
    if result.trace:
        blocks += _program(result.trace)
    if result.fix:
        blocks.append(_bullets(fix_result.report_lines(result.fix)))
    for number, finding in enumerate(result.findings, 1):
        if not finding.repro:  # no case of it is known to fail
            blocks += map(_text, finding.notes)
            continue
        lines = [("Started from", describe(finding.start)), ("Fails", describe(finding.smallest))]
        lines += [("Passes", describe(case)) for case in finding.boundary]
        lines += [line for line in formatting.statements(finding) if line[0] != "Smallest"]
        if finding.failure_rate is None and not finding.late:
            lines.append(("Failure rate", f"{finding.failures} of {finding.runs} runs of failing cases"))
        blocks += [
            f"**Finding {number}: {finding.verdict}** ({formatting.certainty(finding)})",
            _text(formatting.what_happened(finding)),
            _table(*formatting.sizes(finding)),
            _bullets(lines),
        ]
    if result.cases and (len(result.cases) > 1 or not result.findings):
        blocks += [_table(*formatting.cases(result)), _text(formatting.shared_process_note(result))]
    return blocks + [f"Warning: {_text(warning)}." for warning in result.warnings]


def _program(trace: Trace) -> list[str]:
    lines = [
        ("Traced", shlex.join(trace.program)),
        (trace.verdict or "stopped", traced.headline(trace)),
        *traced.details(trace),
    ]
    if trace.verdict != "pass" and not trace.reproduced:
        lines += [("Last ops", traced.op_line(op)) for op in trace.last_ops]
    return [_bullets(lines), _table(*traced.ranks(trace))]


def _component(result: Result) -> str:
    stalled = result.trace.stall.processes if result.trace and result.trace.stall else ()
    hung = [process for finding in result.findings for process in finding.processes]
    if seen := stacks.rocm_components(hung or stalled):
        return f"{seen[0]}{''.join(f', called from {name}' for name in seen[1:])}, by the native stack."
    usual = sorted({name for finding in result.findings for name in catalogue.rocm_libraries(finding.smallest)})
    if usual and result.machine.backend == "rocm":
        return f"Not determined. The op usually runs in {', '.join(usual)}."
    return "Not determined."


def _evidence_of_the_program(trace: Trace, *, with_log: bool) -> list[str]:
    blocks = []
    if trace.stall:
        blocks += ["The program's stacks, innermost first:", _fenced(stacks.as_text(trace.stall.processes))]
    if with_log and trace.kernel_log:
        blocks += ["Kernel log:", _fenced(formatting.kernel_text(trace.kernel_log))]
    return blocks


def _steps_of_the_program(result: Result) -> list[str]:
    """Return the steps for a result that has no repro script."""
    if not result.trace or result.trace.verdict not in FAILURES:
        return ["Nothing to reproduce."]
    return [
        "No shorter script is known to fail. The program was run as:",
        _fenced(shlex.join(result.trace.program)),
    ]


def _steps(finding: Finding) -> list[str]:
    if not finding.script:
        return []
    name = (finding.repro or "repro.py").rpartition("/")[2]
    beside = [
        f"It reads `{name}`, which lies beside it. "
        "**That file holds the program's own data:** look before you share it."
        for name in finding.smallest.files
    ]
    own = ["**The values in it come from the program's own data.**"] if finding.data and not beside else []
    return [
        *beside,
        *own,
        f"Save this as `{name}` and run it with `python`. It prints each phase as it enters it.",
        _fenced(finding.script, "python"),
    ]


def _evidence(finding: Finding, result: Result) -> list[str]:
    of = f" (finding {result.findings.index(finding) + 1})" if len(result.findings) > 1 else ""
    blocks = [f"Python stack{of}:", _fenced(finding.stack)] if finding.stack else []
    if any(thread.native for process in finding.processes for thread in process.threads):
        blocks += [f"Native stacks{of}, innermost first:", _fenced(stacks.as_text(finding.processes))]
    if process := finding.process:
        blocks.append(
            _text(f"Process state {process.state}, wait channel {process.wchan or 'none or not readable'}.")
        )
    return [*blocks, f"Kernel log{of}:", _fenced(formatting.kernel_text(finding.kernel_log))]


def _text(text: str) -> str:
    """Escape text so that it shows as it is: no markup, no HTML, no mention and no link."""
    escaped = re.sub(
        r"[\\`*\[\]|#]|(?<![^\W_])_|_(?![^\W_])|~(?!/)", r"\\\g<0>", " ".join(without_identity(text).split())
    )
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8203;").replace("://", ":&#8203;//")


def _fenced(text: str, language: str = "text") -> str:
    text = without_home(text) if language == "python" else without_identity(text)  # a script has to run
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _bullets(lines: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"- **{name}:** {_text(text)}" for name, text in lines)


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(_text, row)) for row in rows[:_MOST_ROWS]]
    more = f"\n\nAnd {len(rows) - _MOST_ROWS} more, in result.json." if len(rows) > _MOST_ROWS else ""
    return tabulate(cells, headers, "github", disable_numparse=True) + more if cells else ""
