"""The folded parts of the bug report: all that was tried, and the stacks and logs."""

from hangbisect.codegen.kinds import describe
from hangbisect.model.results import Finding, Result, Trace
from hangbisect.report import findings, fix_result, formatting, live, stacks, summary, traced
from hangbisect.report.markup import bullets, escaped, fenced, folded, table
from hangbisect.under_test.os import shell


def folds(result: Result) -> list[str]:
    trace, replayed = result.trace, [finding for finding in result.findings if finding.repro]
    tried = [bullets([*summary.hidden_lines(result), *(fix_result.tried(result.fix) if result.fix else ())])]
    tried += [block for finding in replayed for block in _search(finding, result)]
    tried += _program(trace, is_shown=not replayed) if trace else []
    if len(result.cases) > 1 or (result.cases and trace):
        tried += [table(*formatting.cases(result)), escaped(formatting.shared_process_note(result))]
    seen = [block for finding in result.findings for block in _stacks_and_log(finding, result)]
    if trace and trace.stall:
        seen += ["The program's stacks, innermost first:", fenced(stacks.as_text(trace.stall.processes))]
    if trace and trace.stall and (queues := live.queues_text(trace.stall)):
        seen += ["The GPU's queues that did not move:", fenced(queues)]
    if trace and trace.stderr:
        seen += ["The last that the program wrote to stderr:", fenced("\n".join(trace.stderr))]
    if trace and trace.kernel_log and not result.findings:
        seen += [f"{_log_name(result)}:", fenced(formatting.kernel_text(trace.kernel_log))]
    log = "event log" if result.machine.is_windows else "kernel's log"
    return [folded("All that was tried", tried), folded(f"Stacks and the {log}", seen)]


def _log_name(result: Result) -> str:
    return "Event log" if result.machine.is_windows else "Kernel log"


def _search(finding: Finding, result: Result) -> list[str]:
    is_shown = finding is summary.first_replayed(result)
    lines = [] if is_shown else [("Fails", describe(finding.smallest)), *findings.main_lines(finding)]
    said = f"{findings.what_happened(finding)} ({findings.certainty(finding)})"
    return [
        f"**Finding {result.findings.index(finding) + 1}: {finding.verdict}**, {escaped(said)}",
        table(*findings.sizes(finding)),
        bullets([*lines, *findings.further_lines(finding)]),
    ]


def _program(trace: Trace, *, is_shown: bool) -> list[str]:
    lines = [("Program", shell.join(trace.program)), (trace.verdict or "stopped", traced.headline(trace))]
    lines = [] if is_shown else [*lines, *traced.details(trace)]
    if trace.verdict != "pass" and not trace.reproduced:
        lines += [("Last ops", traced.op_line(op)) for op in trace.last_ops]
    has_all_ranks = is_shown and len(trace.ranks) <= summary.MOST_ROWS and trace.verdict != "pass"
    return [bullets(lines), "" if has_all_ranks else table(*traced.ranks(trace))]


def _stacks_and_log(finding: Finding, result: Result) -> list[str]:
    of = f" (finding {result.findings.index(finding) + 1})" if len(result.findings) > 1 else ""
    blocks = [f"Python stack{of}:", fenced(finding.stack)] if finding.stack else []
    if any(thread.native for process in finding.processes for thread in process.threads):
        blocks += [f"Native stacks{of}, innermost first:", fenced(stacks.as_text(finding.processes))]
    if (process := finding.process) and not result.machine.is_windows:
        blocks.append(
            escaped(f"Process state {process.state}, wait channel {process.wchan or 'none or not readable'}.")
        )
    return [*blocks, f"{_log_name(result)}{of}:", fenced(formatting.kernel_text(finding.kernel_log))]
