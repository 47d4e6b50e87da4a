"""Finds one remedy that a program can adopt, among the groups that `remedies/` proposes."""

from collections.abc import Callable, Iterable, Sequence

from hangbisect.model.case import Case, Change, Harm, merged
from hangbisect.model.workaround import harm_of
from hangbisect.search.confirmation import repeat_the_failure
from hangbisect.search.evidence import Answer
from hangbisect.search.space import FULL_TIMEOUT
from hangbisect.search.split import first_failing
from hangbisect.search.trials import Group, Trials

# The most failures to spend on finding a better workaround than the one in hand.
FEW_FAILURES = 2
# A more harmful workaround has to be clearly faster: one timing is noisy.
_CLEARLY_FASTER, _NOISE_SECONDS = 0.7, 0.002

# Each group is asked for only when those before it have been tried, so it may depend on what they showed.
Candidates = Callable[["WorkaroundSearch"], Iterable[Group]]


class WorkaroundSearch:
    def __init__(self, trials: Trials, cures: Sequence[Change] = ()) -> None:
        self.cures = tuple(cures)  # the flags and choices that the search has already found
        self.is_narrowed = True  # False if a group was kept larger than it may need to be
        self._trials, self._prober = trials, trials.prober
        self._failures_before = self._prober.failure_count
        self._found: list[tuple[Change, float]] = []  # each with the time that the op took under it
        self._being_narrowed: Change | None = None  # the answer if the search is stopped meanwhile

    @property
    def best(self) -> Change | None:
        """The least harmful workaround that has worked, unless a more harmful one was clearly faster."""
        if not self._found:
            return None if self._prober.space.verified else self._being_narrowed
        (best, least), *others = sorted(self._found, key=lambda found: harm_of(found[0]))
        for change, seconds in others:
            if harm_of(change) < Harm.SLOWING_FLAG and seconds + _NOISE_SECONDS < _CLEARLY_FASTER * least:
                best, least = change, seconds
        return best

    @property
    def failures(self) -> int:
        """How often the failure has been provoked in looking for a workaround."""
        return self._prober.failure_count - self._failures_before

    def sizes_that(self, answer: Answer) -> list[Case]:
        """Return the cases that differ from the starting case only in their sizes, and gave this answer."""
        return self._prober.evidence.family(self._prober.start, answer)

    def passes(self, case: Case, change: Change | None = None) -> bool:
        """Run a case other than the starting one, and return whether it passes.

        With a change, its values are checked.
        """
        trial = self._to_verify(case, change) if change else case
        return self._prober.ask(trial, strictness=FULL_TIMEOUT) is Answer.PASSES

    def count_until_failure(self, cases: Sequence[Case]) -> int:
        """Given cases of growing size, return how many lie below the first that fails."""
        prober = self._prober

        def fails(index: int) -> bool:
            return prober.ask(cases[index], strictness=FULL_TIMEOUT) in (Answer.FAILS, Answer.BREAKS)

        return first_failing(-1, len(cases), fails, lambda _: prober.effort.hang_cost())

    def compare(self, candidates: Candidates) -> None:
        """Verify each candidate group whole, and keep those that pass.

        Once one has passed, skip those that are at least as harmful as a flag that slows the program.
        """
        for group in candidates(self):
            if not self._found or harm_of(merged(group)) < Harm.SLOWING_FLAG:
                self._keep_if_verified(merged(group))

    def find_first(self, candidates: Candidates) -> None:
        """Try the groups in turn, until part of one works."""
        for group in candidates(self):
            if cure := self._cure_in(group):
                self._keep_if_verified(merged(cure))
            if self.best and (harm_of(self.best) != Harm.SLOWING_FLAG or self.failures >= FEW_FAILURES):
                return

    def _cure_in(self, group: Group) -> Group:
        prober, trials, start = self._prober, self._trials, self._prober.start
        while group and not trials.is_ruled_out(group):
            answer = trials.try_group(start, group)
            if answer is Answer.FAILS:
                break
            if prober.machine_went_down:
                self.is_narrowed = len(group) == 1
                return group if answer is Answer.PASSES else []
            if answer is Answer.PASSES:
                return self._narrowed(group)
            self._see_that_the_failure_repeats()
            conflict = trials.conflicting_remedy(start, group)
            group = [member for member in group if member != conflict]
        return []

    def _narrowed(self, group: Group) -> Group:
        self.is_narrowed = len(group) == 1
        # If no runs are left, keep the group that has passed as it is.
        if self._prober.runs_left <= 0:
            return group
        self._being_narrowed = merged(group)
        self._see_that_the_failure_repeats()
        cure = self._trials.narrowed(self._prober.start, [group])
        self._being_narrowed = None
        self.is_narrowed = len(cure) < 2 or self._trials.members_shown_needed(cure) == cure
        return cure

    def _see_that_the_failure_repeats(self) -> None:
        """Run the starting case again if it has failed only once.

        If it never fails again, further trials are wasted.
        """
        prober = self._prober
        if prober.effort.earlier.failures_without + prober.failure_count < 2:
            repeat_the_failure(prober, prober.start)

    def _to_verify(self, case: Case, change: Change) -> Case:
        space = self._prober.space
        return (space.verified or space.apply)(case, change)

    def _keep_if_verified(self, change: Change) -> None:
        prober = self._prober
        case = self._to_verify(prober.start, change)
        if self._trials.ask_as(case, prober.start, change) is Answer.PASSES:
            self._found.append((change, prober.evidence.runs_of(case).passes[-1].op_seconds or 0.0))
