"""One starting case on one environment: its verdict and, if it fails, the search, the finding and a workaround."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable

from msgspec.structs import replace

from hangbisect.codegen import short_repro
from hangbisect.codegen.kinds import describe, kind_of
from hangbisect.commands.steps import coverage
from hangbisect.commands.steps.draft import Explained, ResultDraft, Row
from hangbisect.commands.steps.op_workarounds import space_with_workarounds, write_workaround
from hangbisect.execution.cache import CachedProbe
from hangbisect.execution.case_runner import CaseRunner
from hangbisect.execution.control_run import FailedControl, why_untestable
from hangbisect.model import messages
from hangbisect.model.case import Case, changed, merged
from hangbisect.model.errors import Untestable, Wedged
from hangbisect.model.outcome import STARTUP_PHASES, Outcome, same_failure
from hangbisect.model.results import CaseResult, Finding
from hangbisect.ops.catalogue import rates
from hangbisect.remedies.for_an_op import suggested_by_a_search
from hangbisect.search.conclusion import Conclusion, where_it_ran
from hangbisect.search.cures import one_value_each
from hangbisect.search.search import Search
from hangbisect.search.space import FULL_TIMEOUT, Effort, Space


def space_on(runner: CaseRunner, draft: ResultDraft, start: Case) -> Space:
    """Return the search space for a case on this runner, including its workarounds and short repros."""

    def shortened(case: Case, failure: Outcome) -> Case | None:
        short = short_repro.as_short(case, failure)
        return short if failure.failed and runner.script(short).short else None

    return dataclasses.replace(space_with_workarounds(draft, start, runner.machine), shortened=shortened)


class Examination:
    """The search of one case. Each of its steps updates the draft's finding under `key`."""

    def __init__(
        self, draft: ResultDraft, runner: CaseRunner, start: Case, row: Row | None, *, assume: bool = False
    ) -> None:
        settings = draft.run.settings
        self.draft, self.runner, self.start = draft, runner, start
        self.key: Hashable = (runner.connection.index, row)
        self.probe = CachedProbe(runner, row if isinstance(row, int) else None, assume_hangs=assume)
        self.space = space_on(runner, draft, start)
        limit = min(settings.full_timeout, settings.slow_after or float("inf"))
        shares = runner.shares_processes_for(start)
        self.effort = Effort(
            self.probe.hang_cost,
            limit,
            settings.tries,
            settings.confirm,
            shares,
            loop_seconds=draft.run.job.loop_seconds,
            expect=runner.spares.expect,
        )
        self.search = Search(start, self.space, self.probe, self.effort, self.publish, draft.run.meter.enter)

    def publish(self, conclusion: Conclusion | None) -> None:
        self.draft.count(self.probe.served)
        self.draft.set_finding(
            self.key,
            self.completed(conclusion.finding, conclusion.failure, conclusion.short) if conclusion else None,
        )
        if conclusion:
            self.draft.run.meter.best = describe(conclusion.finding.smallest)
            self.draft.save_progress()

    def completed(self, finding: Finding, failure: Outcome, short: Case | None = None) -> Finding:
        """Return the finding with what the search does not know added: its script, its probes and its processes."""
        if short:
            failure = short_repro.without_the_runner(failure)
            finding = replace(finding, stack=failure.stack)
        alike = (outcome for outcome in reversed(self.probe.served.values()) if same_failure(failure, outcome))
        snapshot = failure.snapshot or next((outcome.snapshot for outcome in alike if outcome.snapshot), None)
        job, title = self.draft.run.job, self.runner.connection.environment.title
        is_one_of_several = len(job.environments) > 1 and not job.compare
        where = [f"All of this was seen behind `{title}`. The other launchers may differ."] * is_one_of_several
        return replace(
            finding,
            notes=(*finding.notes, *where),
            script=self.runner.script(finding.smallest).text,
            short_script=self.runner.script(short).short if short else "",
            probe_ids=tuple(self.probe.served),
            processes=snapshot.processes if snapshot else (),
            stacks_problem=snapshot.problem if snapshot else "",
        )

    def follow(self, *, shrink: bool) -> Conclusion | None:
        """Search the failure. Even if that is stopped, the draft gets all that had been found."""
        remedies = [remedy for remedy in self.space.remedies if changed(self.start, remedy) != self.start]
        self.runner.spares.expect_several_like(changed(self.start, merged(one_value_each(remedies))))
        try:
            if shrink:
                self.runner.expect_workarounds(self.start)
                suggested = functools.partial(
                    suggested_by_a_search, replace(self.start, loop=None), self.runner.machine.backend != "cpu"
                )
                self.search.run(None if self.runner.failed_control else suggested)
            else:
                self.search.find_cures()
        finally:
            self.publish(self.search.conclusion())
        self.runner.spares.end()
        return self.search.conclusion()


def examine(
    draft: ResultDraft, runner: CaseRunner, row: Row, name: str, case: Case, *, shrink: bool, assume: bool = False
) -> Examination | None:
    """Run one case and, if it fails, search it. Return None if it passed or an earlier finding covers it."""
    start = runner.starting(case)
    unrun = CaseResult(name=name, case=start)
    draft.set_row(row, unrun)
    known = [one for one in draft.explained if one.machine == runner.machine]
    if covering := next((one for one in known if coverage.predicts(one.conclusion, start)), None):
        draft.set_row(row, unrun, covering.key)
        return None
    exam = Examination(draft, runner, start, row, assume=assume and shrink)
    try:
        if assume and shrink:
            draft.set_row(row, replace(unrun, assumed=True, message="not run: --assume-hangs"), exam.key)
        elif not _needs_following(exam, row, unrun, known, shrink=shrink):
            return None
        conclusion = _follow(exam, shrink=shrink)
    finally:
        draft.count(exam.probe.served)
        if draft.finding(exam.key) is None and draft.row(row).assumed:
            draft.set_row(row, unrun)
        if draft.row(row).seconds is None and (outcome := exam.search.start_outcome):
            draft.set_row(row, _with_outcome(unrun, outcome), exam.key)
    if conclusion is None:
        return None
    if twin := next((one for one in known if _same_finding(one.conclusion, conclusion)), None):
        draft.set_finding(exam.key, None)
        draft.set_row(row, draft.row(row), twin.key)
        return None
    draft.add_explained(Explained(exam.key, runner.machine, conclusion))
    if conclusion.workaround:
        write_workaround(draft, exam.key, conclusion.workaround, runner.machine)
    return exam


def _needs_following(
    exam: Examination, row: Row, unrun: CaseResult, known: list[Explained], *, shrink: bool
) -> bool:
    """Run the starting case, put its outcome in its row, and return whether it is a new failure to search."""
    draft, start = exam.draft, exam.start
    shared = _run_in_a_shared_process(exam)
    if shared and shared.passed:
        draft.set_row(row, _with_outcome(unrun, shared))
        return False
    will_run = exam.probe.recorded(start, FULL_TIMEOUT) is None and len(draft.run.job.environments) == 1
    repro_in_advance = draft.repros.in_advance(draft.finding_count, exam.runner.script(start).text)
    with repro_in_advance if will_run else contextlib.nullcontext():
        # A failure beside spares has to be repeated alone, so a list uses spares only until its first failure.
        quick = shared or (None if known else _run_beside_spares(exam))
        outcome = quick if quick and quick.passed else exam.search.reproduce()
        result = _with_outcome(unrun, outcome)
        if quick and quick.failed and outcome.passed:
            result = replace(result, message=f"{where_it_ran(quick)}: {quick.verdict}, {quick.message}")
        covering = next((one for one in known if coverage.accounts_for(one.conclusion, start, outcome)), None)
        draft.set_row(row, result, covering.key if covering else exam.key)
        if covering or not (outcome.failed or _may_have_a_cure(exam, outcome, shrink=shrink)):
            return False
        exam.publish(exam.search.conclusion())
    draft.run.observer.note(f"{describe(start)}: {outcome.verdict} ({outcome.message})")
    return True


def _run_in_a_shared_process(exam: Examination) -> Outcome | None:
    """Run a case of a list, which is expected to pass, in a shared process. Return None if none may be used."""
    may_share = _is_listed(exam) and exam.runner.shares_processes_for(exam.start)
    return exam.search.try_in_a_shared_process() if may_share else None


def _run_beside_spares(exam: Examination) -> Outcome | None:
    """Run a case of a list in a spare, if there is one. Return None if it has to run alone."""
    may_be_beside = _is_listed(exam) and exam.runner.spares.may_run_beside(exam.start)
    return exam.search.try_in_a_shared_process() if may_be_beside else None


def _is_listed(exam: Examination) -> bool:
    return len(exam.draft.run.job.entries) > 1 and not exam.start.steps


def _may_have_a_cure(exam: Examination, outcome: Outcome, *, shrink: bool) -> bool:
    job = exam.draft.run.job
    if outcome.verdict != "unsupported" or not exam.probe.served or not (shrink or job.kind in ("doctor", "fix")):
        return False
    # No flag helps with generated inputs that an op refuses, or with a torch that lacks the op.
    is_refused_as_it_is = (
        kind_of(exam.start).errors_of_its_own(exam.start) is None and outcome.phase not in STARTUP_PHASES
    )
    return messages.a_flag_may_cure(outcome.message) or is_refused_as_it_is


def _follow(exam: Examination, *, shrink: bool) -> Conclusion | None:
    outcome = exam.search.start_outcome
    if outcome and outcome.verdict == "unsupported":
        return exam.follow(shrink=False)
    return exam.follow(shrink=True) if shrink else exam.search.conclusion()


def _same_finding(one: Conclusion, other: Conclusion) -> bool:
    return one.finding.smallest == other.finding.smallest and same_failure(one.failure, other.failure)


def _with_outcome(row: CaseResult, outcome: Outcome) -> CaseResult:
    tflops, gb_per_s = rates(row.case, outcome.op_seconds)
    return replace(
        row,
        verdict=outcome.verdict,
        seconds=round(outcome.wall if outcome.phase in STARTUP_PHASES else outcome.seconds, 3),
        phase=outcome.phase,
        message=outcome.message,
        step=outcome.step,
        shared=outcome.shared,
        repeats=outcome.count and outcome.count.repeats,
        op_seconds=outcome.op_seconds,
        tflops=tflops,
        gb_per_s=gb_per_s,
    )


def examine_control(
    draft: ResultDraft, runner: CaseRunner, failed: FailedControl, rows: list[int], *, shrink: bool
) -> None:
    """Search a control that failed, instead of the cases in `rows`. Raise if that shows only that nothing works."""
    exam = Examination(draft, runner, failed.case, None)
    exam.search.reproduce()
    exam.publish(exam.search.conclusion())
    if failed.at_startup and failed.outcome.failed:
        for row in rows:
            result = _with_outcome(draft.row(row), failed.outcome)
            seen = f"{result.message}; seen in the control, which starts the same way"
            draft.set_row(
                row, replace(result, case=runner.starting(result.case), message=seen, assumed=True), exam.key
            )
        if shrink:
            exam.follow(shrink=True)
        return
    conclusion = exam.follow(shrink=failed.outcome.failed)
    if not failed.outcome.failed:
        raise Untestable(why_untestable(failed.outcome, runner.machine))
    if not conclusion or not conclusion.finding.cures:
        draft.set_finding(exam.key, None)
        raise Wedged("even the control, a tiny copy and add, fails here, and no flag cures it")
