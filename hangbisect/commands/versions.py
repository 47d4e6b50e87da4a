"""`versions`: run one job in several environments, and search in the first that shows the failure."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hangbisect.commands.scan import scan
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.commands.trace import trace
from hangbisect.execution.case_runner import Unreachable
from hangbisect.execution.context import RunContext
from hangbisect.model.errors import Status, Stop, Untestable
from hangbisect.model.outcome import FAILURES, same_failure
from hangbisect.model.results import Comparison, Finding, Result, Target, Trace
from hangbisect.store.result_files import write_result

# With up to this many environments, a full table is worth more than the hang that bisection might save.
_FEW_ENVIRONMENTS = 4
# An environment with one of these errors lacks something, and never got as far as the fault.
_LACKING = re.compile(
    r"ImportError|ModuleNotFoundError|SyntaxError|module '\S+' has no attribute|command not found"
)


class GoodAndBad(NamedTuple):
    """The tested environments, split by whether they show the one failure that is being bisected."""

    good: set[int]
    bad: set[int]

    def suspects(self, count: int) -> range:
        """Return the environments that may be the first bad one: after the last good, up to the first bad."""
        end = min(self.bad, default=count - 1)
        return range(max((n for n in self.good if n <= end), default=-1) + 1, end + 1)


def _failures(result: Result) -> list[Finding | Trace]:
    seen: list[Finding | Trace] = [*result.findings, *filter(None, [result.trace])]
    return [one for one in seen if one.verdict in FAILURES]


def good_and_bad(results: Mapping[int, Result]) -> GoodAndBad:
    """Sort the environments into good and bad, by the failure of the newest, as git bisect uses HEAD."""
    failures = {n: _failures(results[n]) for n in sorted(results, reverse=True)}
    every = [failure for own in failures.values() for failure in own]
    followed = min(every, key=lambda failure: bool(_LACKING.search(failure.message)), default=None)
    bad = {n for n, own in failures.items() if followed and any(same_failure(followed, failure) for failure in own)}
    # An environment that could not run the cases that fail elsewhere has not passed them.
    rows = {
        row
        for n in bad
        for row, case in enumerate(results[n].cases)
        if case.verdict in FAILURES and not results[n].trace
    }
    good = {
        n
        for n, result in results.items()
        if result.verdict == "pass" and (not rows or any(result.cases[row].verdict == "pass" for row in rows))
    }
    return GoodAndBad(good, bad)


class Versions:
    def __init__(self, run: RunContext) -> None:
        self._run, self._environments = run, run.job.environments
        self._results: dict[int, Result] = {}
        self._queued: set[int] = set()
        self._wedged: set[int] = set()

    def compare(self) -> None:
        count = len(self._environments)
        self._test(range(count) if self._run.job.compare == "all" or count <= _FEW_ENVIRONMENTS else [count - 1])
        while between := self._untested_suspects():
            # With launchers that can work at once, split the range in three.
            cuts = 2 if len({self._environments[n].launcher for n in between}) > 1 else 1
            self._test({between[len(between) * (cut + 1) // (cuts + 1)] for cut in range(cuts)})
        bad = good_and_bad(self._results).bad
        if bad and self._run.settings.shrink:
            self._run.observer.note(
                f"The first to show the failure is {self._environments[min(bad)].title}: shrinking there."
            )
            self._run_on(min(bad), shrink=True)

    def _untested_suspects(self) -> list[int]:
        return [n for n in good_and_bad(self._results).suspects(len(self._environments)) if n not in self._results]

    def _test(self, indices: Iterable[int]) -> None:
        lanes: dict[str | None, list[int]] = {}
        for index in sorted(indices):
            lanes.setdefault(self._environments[index].launcher, []).append(index)
        self._run.at_once(functools.partial(self._in_turn, lane) for lane in lanes.values())
        if len(lanes) > 1:
            # A scheduler may have held one back for as long as the others ran.
            self._in_turn(sorted(self._queued))
        self._queued.clear()

    def _in_turn(self, indices: list[int]) -> None:
        for index in indices:
            self._run_on(index, shrink=False)
            result = self._results[index]
            self._run.observer.note(f"{self._environments[index].title}: {result.verdict or result.reason}")

    def _run_on(self, index: int, *, shrink: bool) -> None:
        draft, environment = self._draft(index), self._environments[index]
        try:
            if self._run.job.kind == "trace":
                trace(draft, index, environment, shrink=shrink, replay=shrink)
            else:
                # Only the last step may know of wedges elsewhere: before it, their order is a matter of timing.
                scan(draft, {index: environment}, shrink=shrink, after_a_wedge=shrink and bool(self._wedged))
        except Stop as stop:
            if shrink and not _failures(draft.result(stop.status)):
                raise  # keep the verdict that is already known
            self._results[index] = draft.save(stop.status, str(stop))
            if isinstance(stop, Unreachable):
                self._queued.add(index)
            if not isinstance(stop, Untestable):
                raise
        else:
            self._results[index] = draft.save("finished")
        if draft.has_met_a_wedge:
            self._wedged.add(index)

    def _draft(self, index: int) -> ResultDraft:
        return ResultDraft(self._run, self._run.folder / f"stack-{index + 1}")

    def save(self, status: Status, reason: str = "") -> Comparison:
        known = good_and_bad(self._results)
        targets = [
            Target(
                environment.title,
                self._results.get(n) or self._draft(n).result("finished"),
                n not in self._results,
                n in known.bad,
            )
            for n, environment in enumerate(self._environments)
        ]
        suspects = tuple(self._environments[n].title for n in known.suspects(len(targets))) if known.bad else ()
        comparison = Comparison(
            run=str(self._run.folder),
            status=status,
            reason=reason,
            targets=tuple(targets),
            first_bad=suspects[0] if len(suspects) == 1 else None,
            first_bad_range=suspects,
        )
        write_result(self._run.folder, comparison)
        return comparison
