"""Wraps a whole program as a probe that the search can run, with or without remedies."""

from collections.abc import Sequence

from msgspec.structs import replace

from hangbisect.commands.steps.traced_program import JudgedRun, TracedProgram
from hangbisect.commands.steps.workaround_command import trial_case
from hangbisect.diagnosis import endings
from hangbisect.diagnosis.program_verdict import Failure
from hangbisect.diagnosis.recording import FailedTest
from hangbisect.diagnosis.repeated_call import is_same_call, size_made_again, text_to_watch
from hangbisect.diagnosis.suspect import is_an_op
from hangbisect.model.call import Call
from hangbisect.model.case import Case, Change
from hangbisect.model.outcome import Outcome, same_failure
from hangbisect.model.workaround import Workaround
from hangbisect.search.space import Strictness

# A server's repeated request counts at this fraction of the size: lengths vary, while a warm-up is far smaller.
_SIZE_OF_A_LIKE_REQUEST = 0.75


class CallNotMadeAgain(Exception):
    """Raised if the program succeeded without making the call that had failed, so that its run shows nothing."""

    def __init__(self, call: Call, workaround: Workaround) -> None:
        self.call, self.workaround = call, workaround

    @property
    def is_a_test(self) -> bool:
        return self.call.args is None and ".py" in self.call.op


class ProgramProbe:
    """Runs a program that has failed, under the workarounds that it already has and the remedy being tested."""

    def __init__(
        self,
        program: TracedProgram,
        applied: Sequence[Workaround],
        failed: JudgedRun,
        subject: str,
        *,
        passes_if_it_gets_further: bool,
    ) -> None:
        """With `passes_if_it_gets_further`, a run that makes the failing calls but fails later is a pass."""
        assert failed.failure
        self.failures = [failed.failure]  # the first failure, then each later one that a run reached
        self.last = failed
        self.other_failures: list[tuple[Workaround, Failure]] = []  # each with the remedy that it came under
        self._program, self._applied, self._failed, self.subject = program, applied, failed, subject
        self._passes_if_it_gets_further = passes_if_it_gets_further
        self._unserved = [failed]
        self._changes: dict[bytes, Change] = {}
        self._passes: dict[bytes, JudgedRun] = {}

    def apply(self, _: Case, change: Change) -> Case:
        """Return the case that runs the program with this change."""
        workarounds = [*self._applied, Workaround(self.subject, change)]
        case = trial_case(self._program, workarounds, watched=self._watched(), untraced=not self._failed.is_traced)
        self._changes[case.key] = change
        return case

    def pass_with(self, change: Change) -> JudgedRun:
        """Return the latest run that passed with just this change."""
        return next(run for key, run in reversed(self._passes.items()) if self._changes[key] == change)

    @property
    def was_cut_short(self) -> bool:
        """Whether the last run had no remedy, and still failed elsewhere before it came to the failing calls."""
        last = self.last
        is_elsewhere = last.failure is not None and last.failure.call is None and last is not self._failed
        return is_elsewhere and last.case == self._failed.case and bool(self._calls())

    def runs_left(self) -> float:
        """Return how many runs the search may still make.

        Its first is the run that has failed already. Once one has passed, one is reserved for the untraced run.
        """
        if self.last.was_stopped and self._passes:
            return 0  # it is a server, and each further run would need the user to drive it again
        return self._program.runs_left + len(self._unserved) - bool(self._passes)

    def __call__(self, case: Case, strictness: Strictness) -> Outcome:
        change = self._changes.get(case.key)
        if self._unserved:
            return _outcome_of(self._unserved.pop(), self.failures[0])
        purpose = f"now {Workaround('', change).description}" if change else "to see whether the failure repeats"
        run = self.last = self._program.run(case, purpose)
        if run.was_stopped and self._has_served_the_calls(run, change):
            self._program.draft.run.stop.leave_ctrl_c_to_the_program()
        else:
            self._program.end_if_stopped(run)
        if failure := run.failure:
            got_further = self._got_further(run, failure, change)
            if got_further and not self._passes_if_it_gets_further:
                self.failures.append(failure)
            if not (got_further and self._passes_if_it_gets_further):
                # To the search, a program that fails in any call that is known to fail has not been cured.
                is_known = self._is_known(failure) or _ends_alike(run, self._failed)
                if change and not is_known and not same_failure(failure, self.failures[0]):
                    self.other_failures.append((Workaround(self.subject, change), failure))
                return _outcome_of(run, self.failures[0] if is_known else failure)
        elif change and (missing := self._missing_call(run, change)):
            raise CallNotMadeAgain(missing, Workaround(self.subject, change))
        if change:
            self._passes[case.key] = run
        return Outcome("pass", seconds=run.outcome.seconds, wall=run.outcome.wall)

    def _calls(self) -> list[Call]:
        """Return the calls that a run has to make again. A failed test stands in where no op is known."""
        ops = [failure.call for failure in self.failures if failure.call and is_an_op(failure.call)]
        return ops or [Call(failed.test) for failed in self._failed.recording.events(FailedTest)[:1]]

    def _op_before_the_failure(self) -> list[Call]:
        """Return the last op before a crash or a hang outside any op.

        One before an error may have run only to word its message.
        """
        last = self._failed.judged.last_op
        return [last] if last and is_an_op(last) and self._broke_off_between_ops() else []

    def _broke_off_between_ops(self) -> bool:
        return self.failures[0].verdict in ("crash", "hang") and not self._calls()

    def _watched(self) -> list[str]:
        return list(dict.fromkeys(map(text_to_watch, self._calls() or self._op_before_the_failure())))

    def _missing_call(self, run: JudgedRun, change: Change | None) -> Call | None:
        """Return a call that had failed, and that this run did not make again."""
        least = _SIZE_OF_A_LIKE_REQUEST if run.was_stopped else 1
        # A hook that names no op turns something off, as a flag or a switch does.
        hooks = Workaround("", change).hooks if change else ()
        as_other_ops = bool(change and (change.env or change.switches)) or any(not hook.ops for hook in hooks)
        sizes = ((call, size_made_again(call, run.recording, as_other_ops=as_other_ops)) for call in self._calls())
        # The op before a failure only marks how far the program had come, so any size will do.
        skipped = (
            op for op in self._op_before_the_failure() if not size_made_again(op, run.recording, as_other_ops=True)
        )
        return next((call for call, size in sizes if size < least), next(skipped, None))

    def _has_made_the_calls(self, run: JudgedRun, change: Change | None) -> bool:
        return bool(change and self._calls() and not self._missing_call(run, change))

    def _has_served_the_calls(self, run: JudgedRun, change: Change | None) -> bool:
        """Return whether a server made the failing calls with no failure, so that Ctrl-C was meant for it."""
        return run.failure is None and self._has_made_the_calls(run, change)

    def _got_further(self, run: JudgedRun, failure: Failure, change: Change | None) -> bool:
        if self._broke_off_between_ops():  # every op until then had ended well
            return bool(change and failure.call and not self._missing_call(run, change))
        # A failure outside any op may be the same fault in another form, or the doing of a flag or a switch.
        cures_only_the_op = self._passes_if_it_gets_further and not (change and (change.env or change.switches))
        is_another = not self._is_known(failure) if failure.call else cures_only_the_op
        return is_another and self._has_made_the_calls(run, change)

    def _is_known(self, failure: Failure) -> bool:
        """Return whether the failure is in a call that has failed before."""
        call = failure.call
        return call is not None and any(is_same_call(call, known) for known in self._calls())


def _ends_alike(one: JudgedRun, other: JudgedRun) -> bool:
    """Return whether both runs end in an error outside any op, at the same line and with the same status."""

    def ending(run: JudgedRun) -> tuple[object, ...] | None:
        if not (run.is_traced and run.failure and run.failure.verdict == "error" and run.failure.call is None):
            return None
        death = endings.uncaught_error(run.recording, endings.first_to_fail(run.recording))
        return run.outcome.status, death and (death.message.partition(":")[0], death.lines)

    return ending(one) is not None and ending(one) == ending(other)


def _outcome_of(run: JudgedRun, failure: Failure) -> Outcome:
    """Return the run's outcome with this failure's verdict. The exit status is dropped: it may be a shell's."""
    return replace(run.outcome, verdict=failure.verdict, message=failure.message, status=None, phase=None)
