"""Runs one script: from the request to the supervisor to the outcome in the journal."""

from dataclasses import dataclass

from hangbisect.codegen.kinds import describe, kind_of
from hangbisect.codegen.opening import Script
from hangbisect.codegen.verification import WORKAROUND
from hangbisect.execution import deadlines
from hangbisect.execution.case_verdict import Expectation, judge
from hangbisect.execution.connection import Attempt, Connection
from hangbisect.execution.spares import SparePlan
from hangbisect.model.case import Case, Loop
from hangbisect.store.attachments import digest_of
from hangbisect.store.records import Role
from hangbisect.under_test.common import protocol

_BAR_WIDTH = 10


@dataclass(frozen=True)
class Terms:
    role: Role
    deadline: float
    entry: int | None = None
    fork: bool = False
    share: bool = False
    spares: SparePlan | None = None  # if None, live spares stay, and no other is started


def script_digest(script: Script) -> str:
    return digest_of(script.text.encode())


def launch(connection: Connection, case: Case, script: Script, terms: Terms) -> tuple[int, protocol.Observation]:
    run, settings = connection.run, connection.run.settings
    is_case = terms.role == "case"
    running = describe(case) if is_case else "the control"
    whole_timeout = settings.full_timeout if is_case else terms.deadline

    def listen(notice: object) -> None:
        run.stop.check()
        if isinstance(notice, protocol.Tick):
            looping = _loop_progress(case.loop, notice.count) if case.loop and notice.count else ""
            run.progress(looping + running, notice.phase, notice.spent, notice.limit)
        elif isinstance(notice, protocol.MoreTime):
            run.note_once(more_time(running, notice), topic=notice.progress)

    request = protocol.RunScript(
        script.opening,
        script.work,
        connection.variables_for(case.env),
        deadlines.limits(settings, terms.deadline),
        whole_timeout,
        fork=terms.fork,
        share=terms.share,
        spares=list(terms.spares.wanted) if terms.spares else None,
        takes=terms.spares.takes if terms.spares else None,
        may_linger=bool(terms.spares and terms.spares.may_linger),
        has_workaround=WORKAROUND in case.files,
        steps=len(case.steps),
        loop_seconds=case.loop.seconds if case.loop else 0,
        files=case.files,
    )
    kind = kind_of(case)
    expected = Expectation(
        whole_timeout,
        settings.slow_after if is_case else None,
        judged_by_exit_code=kind.judged_by_exit_code,
        errors_of_its_own=kind.errors_of_its_own(case),
    )
    run.progress(running)
    attempt = Attempt(case, terms.role, terms.entry, script_digest(script), terms.deadline, not request.spares)
    return connection.run_probe(attempt, request, listen, lambda seen: judge(seen, expected))


def _loop_progress(loop: Loop, count: protocol.LoopCount) -> str:
    share = min(1, max(count.repeats / loop.times, count.seconds / loop.seconds))
    return f"[{'#' * round(share * _BAR_WIDTH):{_BAR_WIDTH}}] repeat {count.repeats:,} of "


def more_time(subject: str, notice: protocol.MoreTime) -> str:
    return f"Past its deadline, {subject} is {notice.progress}, so it gets more time: {notice.bound:g} s at most."
