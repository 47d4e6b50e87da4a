"""What the terminal and the bug report both say of a result, as plain text and rows."""

import re

from hangbisect.codegen.kinds import describe
from hangbisect.model.case import Case
from hangbisect.model.outcome import FAILURES, KernelLog
from hangbisect.model.results import CaseResult, Comparison, Finding, Result

Table = tuple[list[str], list[list[str]]]

_STARTUP = {"import": "at import", "init": "at GPU start-up", "setup": "in the setup file", "exit": "at exit"}
_MOST_ROWS = 24


def printable(text: str) -> str:
    """Replace the control characters by which a program's output could drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", "?", text)


def counted(number: int, noun: str) -> str:
    """Return the number with its noun: "1 probe", "2 probes"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def where(phase: str | None) -> str:
    """Return the clause, from its comma on, that says in which phase a script failed."""
    if phase is None:
        return ""
    return f", {_STARTUP[phase]} (phase {phase})" if phase in _STARTUP else f", in phase {phase}"


def what_happened(finding: Finding) -> str:
    return f"{finding.message}{where(finding.phase)}"


def sizes(finding: Finding) -> Table:
    """Return a row for each dim and setting: its value at the start, in the smallest case, and where it passes."""
    start, smallest = finding.start, finding.smallest
    alike = len(start.steps) == len(smallest.steps)
    rows = [] if alike else [["steps", str(len(start.steps)), str(len(smallest.steps)), ""]]
    for dim, size in list(smallest.axes.items())[:_MOST_ROWS]:
        passes = [
            c.axes[dim] for c in finding.boundary if len(c.steps) == len(smallest.steps) and c.axes[dim] != size
        ]
        rows.append([dim, str(start.axes.get(dim, "")) if alike else "", str(size), ", ".join(map(str, passes))])
    for name, value in start.choices.items():
        cures = [cure.choices[name] for cure in finding.cures if str(cure) == f"{name} {cure.choices.get(name)}"]
        if cures or name == "dtype" or value != smallest.choices[name] or start.alternatives:
            rows.append([name, value, smallest.choices[name], ", ".join(cures)])
    rows += [[name, value, smallest.env.get(name, "unset"), ""] for name, value in start.env.items()]
    rows += [
        [name, str(value), str(smallest.switches.get(name, "default")), ""]
        for name, value in start.switches.items()
    ]
    return ["", "start", "smallest", "passes at"], rows


def statements(finding: Finding) -> list[tuple[str, str]]:
    """Return what the search learnt as labelled lines, without those that would be empty."""
    rate = f"{finding.failure_rate or 0:.0%}: {finding.failures} of {finding.runs} runs of failing cases"
    useless = ", ".join(map(str, finding.did_not_help))
    lines = [
        ("Data", finding.data),
        ("Cause", finding.programs_mistake and "a mistake of the program's, and no fault of the driver's"),
        *(("Loop", sentence) for sentence in (finding.late.sentences if finding.late else ())),
        ("Smallest", describe(finding.smallest) if finding.smallest.steps else ""),
        ("Rule", finding.rule and f"{finding.rule} (agrees with every probe)"),
        ("Matters", ", ".join(finding.matters)),
        ("Do not matter", ", ".join(finding.does_not_matter)),
        ("Nearest pass", finding.nearest_working and _change(finding.start, finding.nearest_working)),
        *(("Works with", str(cure)) for cure in finding.cures),
        ("Workaround", finding.workaround_words),
        ("No help", useless and f"{useless} (tried in groups, on some of the sizes that fail)"),
        ("Failure rate", finding.failure_rate and rate),
        *(("Also seen", f"{o.verdict} at {describe(o.case)}: {o.message}") for o in finding.also_seen),
        ("Not run", " and ".join(f"the {name}" for name in finding.skipped)),
        *(("Note", note) for note in finding.notes),
        ("Note", finding.stacks_problem and f"Some native stacks are missing: {finding.stacks_problem}"),
    ]
    return [(name, text) for name, text in lines if text]


def _change(start: Case, other: Case) -> str:
    if len(start.steps) != len(other.steps):
        return describe(other)
    return ", ".join(
        f"{d} {size} in place of {start.axes[d]}" for d, size in other.axes.items() if size != start.axes[d]
    )


def certainty(finding: Finding) -> str:
    """Say whether the finding is confirmed, and whether its search is complete."""
    confirmed = "confirmed" if finding.confirmed else "not confirmed"
    return confirmed if finding.complete else f"{confirmed}; search not complete"


def kernel_text(log: KernelLog | None) -> str:
    if log is None:
        return "The kernel's log was not read."
    if log.source is None:
        return f"The kernel's log could not be read ({log.problem})."
    lines = "\n".join(log.lines) or f"The GPU driver logged nothing ({log.source})."
    return f"{lines}\n({log.problem})" if log.problem else lines


def cases(result: Result) -> Table:
    rows = [*result.cases, *filter(None, [result.together])]
    return ["case", "verdict", "time", "rate", ""], [_case_row(row) for row in rows]


def shared_process_note(result: Result) -> str:
    """Say how many of the passes were in a shared process, where they prove less. Empty if none was."""
    shared = sum(row.verdict == "pass" and row.shared for row in result.cases)
    if not shared:
        return ""
    return (
        f"{counted(shared, 'case')} passed in a shared process (--reuse-process), which hides a failure that shows "
        "only in a process's first op. To test that, run it again without --reuse-process."
    )


def _case_row(row: CaseResult) -> list[str]:
    seconds = row.op_seconds or row.seconds
    time = "" if not seconds else f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
    rate = f"{row.tflops:.3g} TFLOP/s" if row.tflops else f"{row.gb_per_s:.1f} GB/s" if row.gb_per_s else ""
    verdict = f"{row.verdict}?" if row.assumed and row.seconds is None else row.verdict or "not run"
    return [row.name, verdict, time, rate, f"{row.message[:120]}{where(row.phase)}"]


def environments(comparison: Comparison) -> Table:
    """Return a row for each environment of `versions`, with its torch, runtime and verdict."""
    rows = []
    for target in comparison.targets:
        result, machine = target.result, target.result.machine
        verdict = "skipped" if target.skipped else result.verdict or result.status
        failed = next((row for row in result.cases if row.verdict == verdict != "pass"), None)
        detail = f"{failed.message[:120]}{where(failed.phase)}" if failed else result.reason
        if verdict == "pass" and (untested := sum(row.verdict != "pass" for row in result.cases)):
            detail = f"{untested} of its {len(result.cases)} cases could not be tested"
        if result.trace and verdict not in ("pass", "untestable"):
            detail = result.trace.message[:120]
        if verdict in FAILURES and comparison.first_bad_range and not target.shows_the_failure:
            detail = f"another failure: {detail}"
        if verdict == "pass" and not detail and shared_process_note(result):
            detail = "in a shared process"
        rows.append([target.name, machine.torch or "", machine.runtime or "", verdict, detail])
    return ["environment", "torch", "runtime", "verdict", ""], rows


def first_bad(comparison: Comparison) -> str:
    """Say which environment is the first to fail, or that none does. Empty if neither is known."""
    *unknown, bad = comparison.first_bad_range or [comparison.first_bad or ""]
    doubt = f", or one of the environments before it that are not known to be good: {', '.join(unknown)}"
    if bad:
        newest = ". The newest environment passes." if comparison.targets[-1].result.verdict == "pass" else ""
        return f"First bad: {bad}{doubt if unknown else ''}{newest}"
    if comparison.verdict != "pass":
        return ""
    hint = " --all tests the skipped ones too." if any(target.skipped for target in comparison.targets) else ""
    return f"No environment that could be tested fails.{hint}"
