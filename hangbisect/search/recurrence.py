"""The statistics of a fault in a loop: whether it comes at a fixed count or by chance, and how often."""

import math
import statistics

import msgspec

from hangbisect.model.results import Pattern

_RISK = 0.01  # the chance of mistaking a random fault for a fixed count, or of ending a loop before it shows
_BEYOND_A_COUNT = 1.5
# Failures that are spread more widely than this fraction of their mean do not come at a fixed count.
_WIDE_SPREAD = 0.5


class Recurrence(msgspec.Struct, frozen=True):
    failed_at: tuple[int, ...]  # the repeat in which each failing loop stopped
    clean_repeats: int = 0  # in loops that did not fail
    precision: int = 1  # a failure may be noticed up to this many repeats late

    @property
    def repeats(self) -> int:
        return sum(self.failed_at) + self.clean_repeats

    @property
    def mean(self) -> float:
        """The mean number of loop iterations per failure."""
        return self.repeats / len(self.failed_at)

    @property
    def pattern(self) -> Pattern:
        spread = max(self.failed_at) - min(self.failed_at)
        typical = statistics.fmean(self.failed_at)
        if spread - self.precision >= _WIDE_SPREAD * typical:
            return "chance"
        # Roughly the probability that random failures would lie as close together as these.
        by_chance = math.pow((spread + self.precision) / typical, len(self.failed_at) - 1)
        return "count" if by_chance <= _RISK else "unknown"

    @property
    def repeats_to_outlast(self) -> int:
        """The loop length at which the fault almost surely shows.

        For a random fault, it allows for the rate's error.
        """
        if self.pattern == "count":
            return math.ceil(_BEYOND_A_COUNT * max(self.failed_at))
        return math.ceil(self.repeats * (math.pow(_RISK, -1 / len(self.failed_at)) - 1))

    @property
    def interval(self) -> tuple[int, int]:
        """The 90% confidence interval of `mean`, for a fault that comes by chance."""
        low, high = (self.repeats / _gamma_quantile(len(self.failed_at), share) for share in (0.95, 0.05))
        return max(1, math.floor(low)), math.ceil(high)


def _gamma_quantile(shape: int, share: float) -> float:
    """Return a quantile of the gamma distribution, by Wilson and Hilferty's approximation."""
    normal = statistics.NormalDist().inv_cdf(share)
    return shape * math.pow(1 - 1 / (9 * shape) + normal / (3 * math.sqrt(shape)), 3)
