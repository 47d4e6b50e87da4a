"""Finding the least sets of flags and choices that make the starting case pass.

Remedies are tried all at once, so that "nothing helps" costs one failure. A group that passes is
narrowed by taking members out, which fails only when a needed one goes.
"""

from collections.abc import Callable, Iterator

from hangbisect.case import Case, Change, changed, merged, order
from hangbisect.search.evidence import RISK_AT_THE_END, Evidence
from hangbisect.search.split import first_failing

# A fault that comes and goes, unnoticed so far, must not make a cure of whatever was tried when it went.
_CLEAN_RUNS = 2
# A short deadline was unfair if a passing case, with the same remedies, takes this share of it.
_MUCH_OF_A_DEADLINE = 0.25


class CureSearch:
    """`cures` and `useless` grow as the search goes, so a search that is stopped keeps what it found."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.cures: list[Change] = []
        self.useless: list[Change] = []

    def run(self, subject: Case) -> None:
        """Narrow on `subject`, a small case that fails as the start does, and verify on the start."""
        start = self.evidence.start
        pool = [remedy for remedy in self.evidence.space.remedies if changed(start, remedy) != start]
        for cure in self._least_cures(subject, pool):
            if self._cures_start(cure):
                self.cures.append(merged(cure))
            elif self.evidence.failure(changed(start, merged(cure))):
                # It only moves the boundary. With others it may still reach as far as the start.
                rest = [remedy for remedy in pool if not any(_within(remedy, c) for c in self.cures)]
                self.cures += map(merged, filter(self._cures_start, self._least_cures(start, rest)))
                break
        self.useless = [r for r in self.useless if not any(_within(r, cure) for cure in self.cures)]

    def _cures_start(self, cure: list[Change]) -> bool:
        evidence, case = self.evidence, changed(self.evidence.start, merged(cure))
        evidence.run_patiently(case)  # no pass tells how long the start takes
        return evidence.passes(case, evidence.runs_for(RISK_AT_THE_END))

    def _least_cures(self, subject: Case, remedies: list[Change]) -> Iterator[list[Change]]:
        evidence = self.evidence
        pool = [remedy for remedy in remedies if evidence.space.valid(changed(subject, remedy))]
        failing: list[list[Change]] = [[]]

        def case_of(group: list[Change]) -> Case:
            return changed(subject, merged(group))

        def ruled_out(group: list[Change]) -> bool:
            """Part of a failing group fails too, unless what it lacks may have caused that failure."""
            return any(
                all(member in known for member in group)
                and all(member in group for member in known if member in evidence.space.double_edged)
                for known in failing
            )

        def passes(group: list[Change]) -> bool:
            if ruled_out(group):
                return False
            if self._no_help(subject, group):
                failing.append(group)
                self.useless += [member for member in group if member not in self.useless]
            return evidence.passed(case_of(group))

        while group := _one_value_each(pool):
            if passes(group):
                cure = self._narrowed(group, passes)
                if evidence.passes(case_of(cure), max(_CLEAN_RUNS, evidence.effort.tries)):
                    yield cure
                    spent = cure
                else:
                    failing[:] = [[]]
                    spent = [] if evidence.flaky and evidence.failure(case_of(cure)) else cure
                    failing.append(cure)
            elif ruled_out(group):
                # A flag with one value stays in, to be tried beside the next value of the others.
                replaced = [a for a in group if any(a != b and _name(a) == _name(b) for b in pool)]
                spent = [a for a in group if a in replaced or a in evidence.space.double_edged] or group
            else:
                spent = [self._spoiler(subject, group)]
                if subject != evidence.start and self._untestable(case_of(group)):
                    # It cannot run on so small a case, as a fused kernel often cannot, but it may on the start.
                    yield spent
            pool = [remedy for remedy in pool if remedy not in spent]

    def _untestable(self, case: Case) -> bool:
        return not any(outcome.failed for outcome in self.evidence.outcomes(case))

    def _witness(self, subject: Case) -> Case | None:
        """The smallest case like `subject` that passes."""
        return min(filter(self.evidence.passed, self.evidence.family(subject)), key=order, default=None)

    def _no_help(self, subject: Case, group: list[Change]) -> bool:
        """Whether the subject still fails. A group that is harmful, or only slow, may hide a cure."""
        evidence, case = self.evidence, changed(subject, merged(group))
        failure = evidence.failure(case) if evidence.fails(case) else None
        witness = self._witness(subject)
        if not failure or not witness:
            return failure is not None
        control = self._timed(witness, group)
        if evidence.fails(control):
            return len(group) == 1
        # A flag can add seconds to any case, as when it makes a library load all of its kernels.
        took = max((outcome.seconds for outcome in evidence.outcomes(control)), default=0)
        if failure.cut_short and took > _MUCH_OF_A_DEADLINE * failure.seconds:
            evidence.run_patiently(case)
        return evidence.fails(case)

    def _timed(self, witness: Case, group: list[Change]) -> Case:
        """The witness with the group's changes, once it has had all the time that they may need."""
        case = changed(witness, merged(group))
        self.evidence.run_patiently(case)
        return case

    def _spoiler(self, subject: Case, group: list[Change]) -> Change:
        """The member that breaks things in a new way. It is sought on a passing case if it shows there."""
        evidence, witness = self.evidence, self._witness(subject)
        if witness and not evidence.passes(self._timed(witness, group)):
            cost = evidence.effort.hang_cost()

            def spoiled(count: int) -> bool:
                return not evidence.passes(self._timed(witness, group[:count]))
        else:
            cost = 1

            def spoiled(count: int) -> bool:
                case = changed(subject, merged(group[:count]))
                return not evidence.fails(case) and not evidence.passed(case)

        return group[first_failing(0, len(group), spoiled, lambda _: cost) - 1]

    def _narrowed(self, group: list[Change], passes: Callable[[list[Change]], bool]) -> list[Change]:
        """Take members out of a passing group while it passes."""
        # A probe with other flags has to start cold, so whole kinds go first, in one piece each.
        pieces = [
            [member for member in group if member.env],
            [member for member in group if member.choices or member in self.evidence.space.long_shots],
            [member for member in group if member.choices],
        ]
        width = max(1, int(len(group) / (self.evidence.effort.hang_cost() + 1)))
        for size in dict.fromkeys((width, 1)):
            pieces += [group[n : n + size] for n in reversed(range(0, len(group), size))]
        for piece in pieces:
            rest = [member for member in group if member not in piece]
            if rest != group and passes(rest):
                group = rest
        return group


def _one_value_each(pool: list[Change]) -> list[Change]:
    group: dict[tuple[str, ...], Change] = {}
    for remedy in pool:
        group.setdefault(_name(remedy), remedy)
    return list(group.values())


def _name(remedy: Change) -> tuple[str, ...]:
    return (*remedy.env, "", *remedy.choices)


def _within(remedy: Change, cure: Change) -> bool:
    return merged([cure, remedy]) == cure
