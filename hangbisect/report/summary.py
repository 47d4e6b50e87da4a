"""The part of the bug report that is not folded: what fails, how to see it fail, what passes, and on what."""

import re

from hangbisect.codegen import short_repro, user_code
from hangbisect.codegen.kinds import describe
from hangbisect.diagnosis import frames
from hangbisect.model.outcome import FAILURES
from hangbisect.model.results import Finding, Result, Trace
from hangbisect.report import findings, fix_result, formatting, live, traced
from hangbisect.report.formatting import Lines
from hangbisect.report.machine_facts import card_and_versions, environment_name
from hangbisect.report.markup import bullets, escaped, fenced, table
from hangbisect.under_test.os import shell

_MOST_BULLETS, MOST_ROWS = 10, 8
_LINES_OF_SCRIPT_AND_BULLETS = 31  # with all that may stand around them, that makes 60
_LONGEST_SETUP_SHOWN = 4
_LONGEST_SUBJECT = 120
_READS_A_VARIABLE = re.compile(r"""(?:environ(?:\.get)?|getenv)[\[(]['"](\w+)""")
_VERBS = {
    "hang": "hangs",
    "crash": "crashes",
    "error": "raises an error",
    "wrong": "gives wrong values",
    "slow": "is too slow",
    "overflow": "overflows",
    "nan": "gives a NaN",
    "oom": "runs out of memory",
    "unsupported": "is not supported",
}
_NOUNS = {"wrong": "Wrong values", "nan": "NaN", "slow": "Slowness"}


def title(result: Result) -> str:
    on, trace = environment_name(result.machine), result.trace
    if finding := first_replayed(result):
        verdict, subject = finding.verdict, describe(finding.smallest)
    elif trace and trace.verdict and trace.verdict in FAILURES:
        verdict, subject = trace.verdict, trace.suspect.call if trace.suspect else _program_at(trace, result)
    else:
        return escaped(f"{'No failure found' if result.exit_code == 0 else 'No repro'} on {on}")
    return escaped(f"{_NOUNS.get(verdict, verdict.capitalize())} in {subject[:_LONGEST_SUBJECT]} on {on}")


def _program_at(trace: Trace, result: Result) -> str:
    return f"{traced.subject(result)}{frames.at(trace.stall.line) if trace.stall else ''}"


def first_replayed(result: Result) -> Finding | None:
    return next((finding for finding in result.findings if finding.repro), None)


def blocks(result: Result) -> list[str]:
    """Return the report's opening: one sentence, the repro, and the few facts that a maintainer reads first."""
    finding, trace = first_replayed(result), result.trace
    if finding:
        opening = [_sentence_of_a_finding(finding, result), *_repro(finding)]
    elif trace:
        opening = [_sentence_of_a_program(trace, result), *_ranks_or_threads(trace), *_command(trace, result)]
    else:
        opening = _cases(result)
    stopped = [] if result.status == "finished" else [("Not finished", result.reason or result.status)]
    shown = [
        *stopped,
        *lines(result)[: _most_bullets(result)],
        ("Card and versions", card_and_versions(result.machine)),
    ]
    return [*opening, bullets(shown)]


def lines(result: Result) -> Lines:
    """Return the labelled lines of the report, the most important first."""
    finding, trace = first_replayed(result), result.trace
    of_the_fix = fix_result.lines(result.fix) if result.fix else []
    own = []
    if finding:
        own = findings.main_lines(finding, traced.place_of(finding, result))
        if result.fix:  # the fix's remedy line already names this workaround
            own = [(label, text) for label, text in own if label != "Workaround"]
        if trace and trace.suspect and trace.reproduced:
            own.append(("Seen in", f"{shell.join(trace.program)}, as {traced.op_line(trace.suspect)}"))
    elif trace:
        own = [*traced.details(trace), *(("Note", note) for other in result.findings for note in other.notes)]
    others = [
        ("Another failure", f"{describe(other.smallest)} {_VERBS[other.verdict]}")
        for other in result.findings
        if other.repro and other is not finding
    ]
    every = [
        *of_the_fix,
        *own,
        *formatting.known_issues(result),
        *others,
        *(("Warning", w) for w in result.warnings),
    ]
    return formatting.notes_last(every)


def hidden_lines(result: Result) -> Lines:
    """Return the labelled lines that do not fit in the report's opening summary."""
    return lines(result)[_most_bullets(result) :]


def script_lines(result: Result) -> int:
    """Return how many lines the repro in the summary has."""
    finding = first_replayed(result)
    return _with_the_setup_folded(finding.short_script).count("\n") if finding else 0


def _most_bullets(result: Result) -> int:
    return max(1, min(_MOST_BULLETS, _LINES_OF_SCRIPT_AND_BULLETS - script_lines(result)))


def _sentence_of_a_finding(finding: Finding, result: Result) -> str:
    case = finding.smallest
    subject, on = describe(case), environment_name(result.machine)
    if len(case.steps) > 1:
        subject = f"A sequence of {len(case.steps)} ops in one process ({subject})"
    return escaped(f"{subject} {_VERBS[finding.verdict]} on {on}: {findings.what_happened(finding).rstrip('.')}.")


def _sentence_of_a_program(trace: Trace, result: Result) -> str:
    on = environment_name(result.machine)
    if trace.verdict not in _VERBS:
        return escaped(f"On {on}, {traced.headline(trace)}.")
    subject = traced.subject(result)
    said = f"{subject[0].upper()}{subject[1:]} {_VERBS[trace.verdict]} on {on}"
    return escaped(f"{said}: {traced.headline(trace).rstrip('.')}.")


def _repro(finding: Finding) -> list[str]:
    data = [f"It reads `{name}`, which lies beside it." for name in finding.smallest.files]
    data += ["**That is the program's own data:** look before you share it."] if finding.data else []
    if finding.short_script:
        return [
            " ".join([f"This script was run in a fresh process, and failed{_failing_line(finding)}.", *data]),
            fenced(_with_the_setup_folded(finding.short_script), "python"),
        ]
    certainty = findings.certainty(finding)
    if finding.smallest.op == user_code.RUN:
        command = shell.join(user_code.command_line(finding.smallest), finding.smallest.env)
        return [f"To reproduce it ({certainty}):", fenced(command)]
    needs = "needs only torch" if finding.smallest.op != user_code.FUNCTION else "holds the function"
    return [" ".join([f"To reproduce it, run `repro.py`, which {needs} and is folded below ({certainty}).", *data])]


def _failing_line(finding: Finding) -> str:
    script = finding.short_script.split("\n")
    at = re.search(rf'"{short_repro.FILE_NAME}", line (\d+),? in <module>', finding.stack)
    line = script[int(at[1]) - 1].strip() if at and int(at[1]) <= len(script) else ""
    return f" at `{line}`" if line and "`" not in line and len(line) <= _LONGEST_SUBJECT else ""


def _with_the_setup_folded(script: str) -> str:
    before, begins, rest = script.partition(f"{short_repro.SETUP_BEGINS}\n")
    setup, _, after = rest.rpartition(f"{short_repro.SETUP_ENDS}\n")
    count = setup.count("\n")
    if not begins or count <= _LONGEST_SETUP_SHOWN:
        return script
    note = f"# Here go the {count} lines of a --setup file. They are in repro.py, folded below.\n"
    if variables := ", ".join(dict.fromkeys(_READS_A_VARIABLE.findall(setup))):
        note += f"# They use the environment's {variables}.\n"
    return f"{before}{note}{after}"


def _ranks_or_threads(trace: Trace) -> list[str]:
    return [table(*traced.ranks_or_threads(trace), MOST_ROWS)]


def _command(trace: Trace, result: Result) -> list[str]:
    if trace.verdict not in FAILURES:
        return []
    if not trace.program:
        command = live.replay_command(trace)
        untried = (
            ["This repeats the stuck kernel's product, and has not been tried:", fenced(command)] if command else []
        )
        return ["No repro is known: the program was already running when it was looked at.", *untried]
    return [
        "No shorter repro is known. The program was run as:",
        fenced(" ".join(shell.join(trace.program).split("\n"))),
    ]


def _cases(result: Result) -> list[str]:
    return [
        escaped(f"On {environment_name(result.machine)}, {formatting.passed(result)}."),
        table(*formatting.cases(result), MOST_ROWS),
        escaped(formatting.shared_process_note(result)),
    ]
