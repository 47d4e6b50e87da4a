"""What the terminal and the report both say of a traced program."""

from hangbisect.diagnosis import frames, stuck_queues
from hangbisect.model import messages
from hangbisect.model.results import Checked, Finding, Result, Stall, Trace, TracedOp
from hangbisect.report import live, stacks
from hangbisect.report.formatting import Table, counted

_MOST_CAUGHT = 3
_MOST_NAMED = 4


def is_for_a_vendor(result: Result) -> bool:
    """Whether anything points at torch or the GPU's software, and not at the program."""
    trace = result.trace
    if any(finding.programs_mistake for finding in result.findings):
        return False
    if trace and (trace.verdict in ("overflow", "nan") or messages.is_programs_mistake(trace.message)):
        return False
    if may_be_a_bad_index(result):
        return False
    if trace is None or result.findings:
        return True
    if trace.stall and trace.stall.state == "stuck" and any(queue.is_stuck for queue in trace.stall.queues):
        return True
    if trace.suspect and trace.verdict in ("hang", "slow", "crash", "wrong"):
        return True
    in_the_runtime = (
        trace.stall
        and trace.verdict == "hang"
        and (stacks.rocm_components(trace.stall.processes) or "GPU" in trace.stall.summary)
    )
    if result.command == "watch" and trace.verdict == "crash":  # no op is known, so it could be any library's
        return messages.is_gpu_error(trace.message) or bool(trace.kernel_log and trace.kernel_log.lines)
    return bool(in_the_runtime) or trace.verdict == "crash" or messages.is_gpu_error(trace.message)


def may_be_a_bad_index(result: Result) -> bool:
    """Return whether the program failed as on an index out of range, and no replay on valid indices failed."""
    trace = result.trace
    if trace is None or trace.suspect is None or trace.reproduced:
        return False
    return messages.may_be_a_bad_index(trace.suspect.op, trace.message)


def subject(result: Result) -> str:
    """Return what to call the program in a sentence."""
    return "a traced program" if result.command in ("trace", "fix") else "a running program"


def place_of(finding: Finding, result: Result) -> str:
    """Return the user's layer and line for the finding that replays the program's failure, or else nothing."""
    trace = result.trace
    if not (trace and trace.suspect and trace.reproduced and finding is result.findings[0]):
        return ""
    return place(trace.suspect.module, trace.suspect.own_line)


def place(module: str | None, line: str | None) -> str:
    """Return a location such as "layer up (model.py:8)", or as much of that as is known."""
    if module:
        return f"layer {module} ({frames.short(line)})" if line else f"layer {module}"
    return f"the op at {frames.short(line)}" if line else ""


def headline(trace: Trace) -> str:
    if look := live.look_of(trace):
        return f"{look.summary} ({trace.message})" if trace.message else look.summary
    if trace.verdict == "pass":
        return "the program ended well"
    if trace.verdict is None:
        return f"the program did not run to its end{f'; {trace.stall.summary}' if trace.stall else ''}"
    if trace.stall and trace.verdict in ("hang", "slow") and trace.suspect not in trace.caught:
        return f"{trace.stall.summary} ({trace.message})"
    if trace.verdict == "overflow":
        return f"{trace.message}. That is the dtype's limit, and no fault of the driver's"
    # A failure that is known only from the output, or from an untraced run, may well have been in an op.
    is_outside = not trace.suspect and trace.last_ops and not messages.is_gpu_error(trace.message)
    return trace.message + (", outside any torch op" if is_outside else "")


def details(trace: Trace) -> list[tuple[str, str]]:
    """Return the labelled lines that go under the headline, those about the user's own code first."""
    lines = _of_the_suspect(trace.suspect) if trace.suspect else live.details(trace)
    if trace.stall and not trace.stall.state and trace.verdict not in ("pass", "hang", "slow", None):
        lines.append(("Last silence", trace.stall.summary))
    if trace.stall and not trace.stall.state and trace.verdict == "hang":
        lines += stuck_queues.describe(trace.stall.gpu)[:1] if stuck_queues.most_telling(trace.stall.queues) else []
    caught = [op for op in trace.caught if op != trace.suspect]
    lines += [("Caught", f"{op.error} in {op_line(op)}") for op in caught[:_MOST_CAUGHT]]
    if len(caught) > _MOST_CAUGHT:
        lines.append(("Caught", f"and {len(caught) - _MOST_CAUGHT} more, in result.json"))
    if checked := trace.checked:
        lines += [("Would fit in", ", ".join(checked.fits)), *check_lines(checked)]
    if trace.stall and trace.stall.stacks_problem:
        lines.append(("Note", f"Some native stacks are missing: {trace.stall.stacks_problem}"))
    return [(name, text) for name, text in [*lines, *(("Note", note) for note in trace.notes)] if text]


def check_lines(checked: Checked) -> list[tuple[str, str]]:
    """Return the labelled lines that say what `--check` compared, and what it did not."""
    ops = checked.ops_without_reference
    share = f"{checked.compared} of {checked.compared + checked.without_reference} distinct cases"
    coverage = f"{share}; {checked.without_reference} had no reference ({_some_of(ops)})" if ops else share
    unseen = list(checked.not_checked)
    if len(unseen) > _MOST_NAMED + 1:
        unseen[_MOST_NAMED:] = [f"and {len(unseen) - _MOST_NAMED} more, in result.json"]
    return [("Checked", coverage), *(("Not checked", work) for work in unseen)]


def _some_of(names: tuple[str, ...]) -> str:
    return ", ".join([*names[:_MOST_NAMED], "…"] if len(names) > _MOST_NAMED else names)


def _of_the_suspect(op: TracedOp) -> list[tuple[str, str]]:
    is_forward_only = op.forward_line is not None and op.own_line == op.forward_line
    within = f", in layer {op.module}" * bool(op.module) + f", on rank {op.rank}" * (op.rank is not None)
    inner = [line for line in (op.line, *op.callers) if line and line != op.own_line]
    return [
        ("In op", op.call),
        ("Called at", "" if is_forward_only else f"{frames.short(op.own_line or '')}{within}".removeprefix(", ")),
        ("Forward call", f"{frames.short(op.forward_line)}{within * is_forward_only}" if op.forward_line else ""),
        (
            "Before that",
            f"the same call had ended well {counted(op.passed_before, 'time')}" if op.passed_before else "",
        ),
        ("By way of", ", ".join(map(frames.short, reversed(inner)))),
    ]


def op_line(op: TracedOp) -> str:
    return f"{op.call}{frames.at(op.own_line)}{f', in layer {op.module}' if op.module else ''}"


def ranks_or_threads(trace: Trace) -> Table:
    """Return the table of where the program's ranks or threads are. It is empty if the suspect op says it all."""
    if trace.ranks and trace.verdict != "pass":
        return ranks(trace)
    if (look := live.look_of(trace)) and (places := live.places(look))[1]:
        return places
    if look and len(stacks.folded(look.processes)) == 1:
        return [], []
    return (
        threads(trace.stall) if trace.stall and trace.verdict in ("hang", None) and not trace.suspect else ([], [])
    )


def ranks(trace: Trace) -> Table:
    rows = []
    for rank in trace.ranks:
        last = rank.last
        where = frames.short(last.line or "") if last else ""
        what = f"{last.op} {last.shape or ''}".strip() + (", not ended" if last.pending else "") if last else ""
        rows.append([str(rank.rank), str(rank.collectives), f"{where}  {what}".strip(), rank.last_words or ""])
    has_deaths = any(rank.last_words for rank in trace.ranks)
    return ["rank", "collectives", "the last", "died of" if has_deaths else ""], rows


def threads(stall: Stall) -> Table:
    """Return a row for each group of equal stacks. Threads outside the user's code are shown only if all are."""
    folds = stacks.folded(stall.processes)
    in_users_code = [fold for fold in folds if _users_frame(fold)]
    return ["who", "at"], [[_who(fold), _place_of(fold)] for fold in in_users_code or folds]


def _users_frame(fold: stacks.Fold) -> str | None:
    return next(filter(frames.is_users, frames.of_its_own(fold.python)), None)


def _who(fold: stacks.Fold) -> str:
    first, *others = fold.names
    return f"{first} and {len(others)} more" if others else first


def _place_of(fold: stacks.Fold) -> str:
    """Return the user's line, and the library's line that it has led to."""
    users, innermost = _users_frame(fold), next(iter(frames.without_ours(fold.python)), "")
    if users is None or users == innermost:
        return frames.short(innermost)
    return f"{frames.short(frames.line_of(users))}, in {frames.line_of(innermost).rpartition('/')[2]}"
