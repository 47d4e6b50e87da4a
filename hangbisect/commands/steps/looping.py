"""Repeating a case that has passed, for a fault that comes late: under `--soak`, and as a replay."""

from msgspec.structs import replace

from hangbisect.commands.steps.draft import ResultDraft, Row
from hangbisect.commands.steps.examine import Examination, examine
from hangbisect.execution.case_runner import CaseRunner
from hangbisect.model.case import Loop
from hangbisect.model.results import CaseResult

_MOST_QUEUED = 100
# The queued repeats have to end within the deadline of one repeat, with room to spare.
_SHARE_OF_THE_TIMEOUT = 0.1
# A first loop runs this many times as many calls as the program had made, since a fault may count other ops too.
_TIMES_THE_PROGRAMS_COUNT, _LEAST_REPEATS = 20, 20_000
# It ends sooner after this many times the program's running time, in which it has made far more calls.
_TIMES_THE_PROGRAMS_TIME = 3
_FIRST_LOOPS_SHARE = 1 / 4  # of the time for all loops


def first_loop_of_a_replay(passed_before: float, program_seconds: float, all_seconds: float) -> Loop:
    """Return a loop that goes well beyond the point that the program reached."""
    loop = Loop(min(_FIRST_LOOPS_SHARE * all_seconds, round(_TIMES_THE_PROGRAMS_TIME * program_seconds, 1)))
    return replace(loop, times=int(min(loop.times, max(_LEAST_REPEATS, _TIMES_THE_PROGRAMS_COUNT * passed_before))))


def examine_in_loops(
    draft: ResultDraft, runner: CaseRunner, row: Row, passed: CaseResult, loop: Loop, *, shrink: bool
) -> Examination | None:
    """Run a passing case in a loop, record the result in `row`, and search any failure as `examine` does.

    On a GPU, half of the time goes to a loop that does not wait after each repeat, since waiting hides races.
    """
    loops = [loop]
    if runner.machine.backend != "cpu":
        fitting = _SHARE_OF_THE_TIMEOUT * draft.run.settings.full_timeout / max(passed.op_seconds or 0, 1e-6)
        waiting = replace(loop, seconds=loop.seconds / 2)
        loops = [waiting, replace(waiting, wait_every=max(2, min(_MOST_QUEUED, int(fitting))))]
    clean: list[tuple[Loop, CaseResult]] = []
    for one in loops:
        try:
            exam = examine(draft, runner, row, passed.name, replace(passed.case, loop=one), shrink=shrink)
        finally:
            result = draft.row(row)
            if result.verdict == "pass":
                clean.append((one, result))
            if result.verdict in ("pass", None):
                message = _how_long_it_passed(clean, len(loops), is_checked=draft.run.settings.check)
                repeats = sum(looped.repeats or 0 for _, looped in clean)
                draft.set_row(row, replace(passed, repeats=repeats or None, message=message))
        if result.verdict != "pass":
            return exam
    return None


def _how_long_it_passed(clean: list[tuple[Loop, CaseResult]], planned: int, *, is_checked: bool) -> str:
    counts = [
        f"{result.repeats or 0:,} repeats"
        + (" with few waits" if loop.wait_every > 1 else "")
        + (f" ({result.message})" if result.message else "")
        for loop, result in clean
    ]
    parts = [f"no failure in {', nor in '.join(counts)}"] if counts else []
    if counts and is_checked:
        parts.append("only a loop's last result was checked")
    if len(clean) < planned:
        parts.append("it was stopped before its loop had ended")
    return "; ".join(parts)
