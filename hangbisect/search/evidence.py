"""Every run that one search has seen, and what each case's runs amount to. Nothing here runs a probe."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangbisect.model.case import Case
from hangbisect.model.outcome import Outcome, same_failure

# Once stray failures have been seen, this many failures with no pass count as the fault. At 5% strays, chance does
# that once in 8,000 cases.
RECURRENCES = 3


class Answer(enum.Enum):
    FAILS = enum.auto()  # with the failure that the search is following
    PASSES = enum.auto()
    BREAKS = enum.auto()  # it fails in another way
    REJECTED = enum.auto()  # it cannot be tested: the op refuses it, or it does not fit in memory
    UNKNOWN = enum.auto()


class Reliability(enum.Enum):
    STEADY = enum.auto()  # one run tells what a case does
    STRAYS = enum.auto()  # the fault is steady, but any case may fail by chance: a pass is proof, a failure is not
    FLAKY = enum.auto()  # the fault is intermittent: a failure is proof, a pass is not


@dataclass
class Runs:
    """The runs of one case: all in order, and also split into failures and passes."""

    case: Case
    outcomes: list[Outcome] = field(default_factory=list)
    failures: list[Outcome] = field(default_factory=list)
    passes: list[Outcome] = field(default_factory=list)

    @property
    def mixed(self) -> bool:
        return bool(self.failures and self.passes)

    @property
    def since_its_first_failure(self) -> list[Outcome]:
        return self.outcomes[self.outcomes.index(self.failures[0]) + 1 :]

    @property
    def fatal(self) -> bool:
        return bool(self.outcomes) and self.outcomes[-1].fatal


class Evidence:
    def __init__(self) -> None:
        self.target: Outcome | None = None  # the failure that is being followed: the first that was seen
        self.reliability = Reliability.STEADY
        self.passes: list[tuple[Case, Outcome]] = []
        self.largest_pass = 0
        self.failing: list[Runs] = []
        self._runs: dict[bytes, Runs] = {}
        self._families: dict[bytes, list[Runs]] = {}

    def add(self, case: Case, outcome: Outcome) -> None:
        key = case.key
        if key not in self._runs:
            self._runs[key] = Runs(case)
            self._families.setdefault(_without_sizes(case).key, []).append(self._runs[key])
        runs = self._runs[key]
        runs.outcomes.append(outcome)
        if self.target is None and outcome.failed:
            self.target = outcome
        if outcome.passed:
            runs.passes.append(outcome)
            self.passes.append((case, outcome))
            self.largest_pass = max(self.largest_pass, case.size)
        elif self.is_target(outcome):
            if not runs.failures:
                self.failing.append(runs)
            runs.failures.append(outcome)

    def follow(self, outcome: Outcome) -> None:
        """Follow an outcome that is not a failure, such as `unsupported`, and reclassify the runs so far."""
        self.target = outcome
        self.keep_only(lambda case, outcome: True)

    def keep_only(self, counts: Callable[[Case, Outcome], bool]) -> None:
        kept = [(case, outcome) for case, outcome in self.everything() if counts(case, outcome)]
        self.passes, self.largest_pass, self.failing, self._runs, self._families = [], 0, [], {}, {}
        if not any(self.is_target(outcome) for _, outcome in kept):
            self.target = None
        for case, outcome in kept:
            self.add(case, outcome)

    def is_target(self, outcome: Outcome) -> bool:
        return self.target is not None and same_failure(self.target, outcome)

    def runs_of(self, case: Case) -> Runs:
        return self._runs.get(case.key) or Runs(case)

    def answer_of(self, case: Case) -> Answer:
        return self.answer_in(self.runs_of(case))

    def family(self, case: Case, *answers: Answer) -> list[Case]:
        """Return the cases that differ from `case` only in their sizes, and gave one of these answers."""
        members = self._families.get(_without_sizes(case).key, [])
        return [runs.case for runs in members if self.answer_in(runs) in answers]

    def everything(self) -> Iterator[tuple[Case, Outcome]]:
        return ((runs.case, outcome) for runs in self._runs.values() for outcome in runs.outcomes)

    def failures(self) -> list[Outcome]:
        return [outcome for runs in self.failing for outcome in runs.failures]

    def answer_in(self, runs: Runs) -> Answer:
        if runs.failures and (self.reliability is not Reliability.STRAYS or runs.fatal):
            return Answer.FAILS
        if runs.mixed:
            return Answer.PASSES
        if runs.failures:
            return Answer.FAILS if len(runs.failures) >= RECURRENCES else Answer.UNKNOWN
        if len(runs.passes) == len(runs.outcomes):
            return Answer.PASSES if runs.passes else Answer.UNKNOWN
        return Answer.BREAKS if any(outcome.failed for outcome in runs.outcomes) else Answer.REJECTED


def _without_sizes(case: Case) -> Case:
    return replace(case, dims=dict.fromkeys(case.dims, 0), steps=tuple(map(_without_sizes, case.steps)))
