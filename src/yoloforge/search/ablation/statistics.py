"""Means over seeds, with 95% confidence intervals."""

import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from scipy import stats


@dataclass(frozen=True)
class Estimate:
    """A mean, and its 95% confidence interval."""

    mean: float
    margin: float
    """Half the width of the interval, which is centred on the mean."""

    @property
    def excludes_zero(self) -> bool:
        return abs(self.mean) > self.margin


def mean_of(values: Sequence[float]) -> Estimate:
    """Return the mean of `values`, with Student's interval."""
    margin = _margin(partial(stats.ttest_1samp, popmean=0), values)
    return Estimate(round(statistics.mean(values), 6), margin)


def difference(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Return the difference of two means, with Welch's interval, which allows unequal variances."""
    margin = _margin(partial(stats.ttest_ind, equal_var=False), values, baseline)
    return Estimate(round(statistics.mean(values) - statistics.mean(baseline), 6), margin)


def _margin(t_test: Callable[..., Any], *samples: Sequence[float]) -> float:
    """Return half the width of a t-test's interval, which is 0 if no sample varies."""
    if all(min(sample) == max(sample) for sample in samples):
        return 0.0
    # SciPy warns of lost precision if one sample is constant, as when a variant never learns.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = t_test(*samples).confidence_interval()
    return round(float(high - low) / 2, 6)
