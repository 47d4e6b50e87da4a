"""The inputs of a search: which cases and remedies it may try, and how much effort it may spend."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hangbisect.model.case import Case, Change, changed
from hangbisect.model.outcome import Outcome
from hangbisect.model.settings import DEFAULT_SOAK
from hangbisect.search.luck import Tally


@dataclass(frozen=True)
class Strictness:
    """Which shortcuts (faster ways to run a case) a probe must not take."""

    cold: bool = False  # no fork of the warm host
    full_timeout: bool = False  # no short deadline
    fresh: bool = False  # no process that cases share
    alone: bool = False  # no spare process, neither its own nor one beside it

    def allows(self, outcome: Outcome) -> bool:
        return not (
            (self.cold and outcome.forked)
            or (self.full_timeout and outcome.cut_short)
            or ((self.fresh or self.cold) and outcome.shared)
            or ((self.alone or self.cold) and not outcome.alone)
        )

    def __or__(self, other: "Strictness") -> "Strictness":
        return Strictness(
            self.cold or other.cold,
            self.full_timeout or other.full_timeout,
            self.fresh or other.fresh,
            self.alone or other.alone,
        )


def is_warm(outcome: Outcome) -> bool:
    """Return whether the probe's process had imported torch before its script began, as a fork or a spare has."""
    return outcome.forked or outcome.spare


ANY_SHORTCUT = Strictness()
FRESH_PROCESS = Strictness(fresh=True)
ALONE = Strictness(fresh=True, alone=True)
FULL_TIMEOUT = Strictness(full_timeout=True, fresh=True)
NO_SHORTCUT = Strictness(cold=True, full_timeout=True, fresh=True)

Probe = Callable[[Case, Strictness], Outcome]


@dataclass(frozen=True)
class Space:
    floors: Mapping[str, int] = field(default_factory=dict)  # each dim's minimum size, if that is not 1
    valid: Callable[[Case], bool] = lambda case: True
    remedies: tuple[Change, ...] = ()  # one flag, switch or choice each, to try as a cure
    long_shots: tuple[Change, ...] = ()  # the remedies that the user gave no reason to suspect
    asked_for: tuple[Change, ...] = ()  # the remedies that the user named
    is_risky: Callable[[Change], bool] = lambda remedy: False  # whether it can itself cause the same failure
    last_resorts: tuple[Change, ...] = ()  # remedies that can harm: tried alone, and only if nothing else cures
    extras: tuple[Change, ...] = ()  # changes that each take away something which the failure may not need
    apply: Callable[[Case, Change], Case] = changed  # gives the case that runs with a remedy
    verified: Callable[[Case, Change], Case] | None = None  # the same, with a check of values and gradients
    # Given a case and its failure: the case that runs its short repro, or None if it has none.
    shortened: Callable[[Case, Outcome], Case | None] = lambda case, failure: None

    def floor(self, dim: str) -> int:
        return self.floors.get(dim, 1)


@dataclass(frozen=True)
class Effort:
    hang_cost: Callable[[], float]  # what a failure costs, in passes; it rises after a wedge
    time_limit: float = math.inf  # where a slow case stops passing
    tries: int = 1
    confirm: bool = True
    passes_share_a_process: bool = False  # so a pass costs next to nothing, unless it is asked to be fresh
    runs_left: Callable[[], float] = lambda: math.inf
    loop_seconds: float = DEFAULT_SOAK  # for all the loops of a looped case together
    expect: Callable[[Sequence[Case]], None] = lambda cases: None  # is told which cases are likely to run next
    # What it takes to confirm a remedy:
    risk: float = 0.0024  # the greatest accepted chance that its passes were luck
    clean_runs: int = 3  # the passes needed with that remedy and no other
    earlier: Tally = field(default_factory=Tally)  # runs that were made before this search, and count too


def effort_for_a_program(runs_left: Callable[[], float], *, confirm: bool, earlier: Tally) -> Effort:
    """Return the effort for a whole program, whose passes are as slow as its failures or slower.

    It therefore accepts more risk than for a case. The untraced run that follows adds one more pass.
    """
    return Effort(lambda: 2, confirm=confirm, runs_left=runs_left, risk=0.04, clean_runs=1, earlier=earlier)
