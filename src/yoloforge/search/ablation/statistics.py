"""Means over seeds, with 95% intervals."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import stats


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float
    """The 95% interval is the mean, give or take this."""

    @property
    def excludes_zero(self) -> bool:
        return abs(self.mean) > self.margin


def _estimate(mean: float, variance_of_mean: float, freedom: float) -> Estimate:
    margin = stats.t.ppf(0.975, freedom) * math.sqrt(variance_of_mean)
    return Estimate(round(mean, 6), round(float(margin), 6))


def mean_of(values: Sequence[float]) -> Estimate:
    """Student's interval."""
    count = len(values)
    return _estimate(statistics.mean(values), statistics.variance(values) / count, count - 1)


def difference(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Welch's interval, which does not assume that the two vary alike."""
    ours, theirs = (statistics.variance(sample) / len(sample) for sample in (values, baseline))
    spread = ours**2 / (len(values) - 1) + theirs**2 / (len(baseline) - 1)
    freedom = (ours + theirs) ** 2 / spread if spread else 1
    return _estimate(statistics.mean(values) - statistics.mean(baseline), ours + theirs, freedom)
