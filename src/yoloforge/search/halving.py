"""Successive halving (Jamieson and Talwalkar, 2016), in synchronous rounds.

A round ends only when all its trials have, so the winner does not depend on which was quicker.
All trials follow one schedule, and the epochs at which rounds may end do not depend on how many
trials there are. So whatever an earlier search has trained serves a later one.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from yoloforge.search.trial import Trial
from yoloforge.training.job import Job

RunRound = Callable[[Sequence[Job], int], Mapping[str, str]]
"""Trains each job up to an epoch, into its checkpoint. Gives why any failed, by the job's key."""

_FINALISTS, _MOST_CUTS = 4, 4
_GRACE_STEPS = 100
"""Before these, scores say more about how soon a model starts to learn than how far it will get."""
_CREDIT_FOR_RISING = 0.5


def round_ends(epochs: int, steps_per_epoch: int) -> list[int]:
    """The epochs at which a round may end, each about twice the one before."""
    earlier = (math.ceil(epochs / 2**cuts) for cuts in range(2, _MOST_CUTS + 1))
    fair = [epoch for epoch in earlier if epoch * steps_per_epoch >= _GRACE_STEPS]
    return sorted({*fair, _half(epochs), epochs})


def scored_epochs(ends: Sequence[int]) -> tuple[int, ...]:
    """Those that `halve` reads."""
    return tuple(sorted({*ends, *map(_half, ends[:-1])}))


def rounds(trials: int, ends: Sequence[int]) -> list[tuple[int, int]]:
    """How many trials each round has, and its last epoch."""
    excess = max(1, trials / _FINALISTS)
    cuts = min(max(round(math.log2(excess)), trials > _FINALISTS), len(ends) - 1)
    places = [round(_FINALISTS * excess ** (left / cuts)) for left in reversed(range(cuts))]
    return list(zip([trials, *places], ends[-cuts - 1 :], strict=True))


def halve(trials: list[Trial], plan: Sequence[tuple[int, int]], run_round: RunRound) -> None:
    """Fills in each trial's history as far as it got. The baseline is never stopped."""
    alive = trials
    for places, until in plan:
        if len(alive) > places:
            alive = sorted(alive, key=lambda t: (not t.is_baseline, -_promise(t), t.number))
            alive = alive[:places]
        dearest_first = sorted(alive, key=lambda trial: -trial.costs["gflops"])  # to end together
        failures = run_round([trial.job for trial in dearest_first], until)
        for trial in alive:
            trial.failure = failures.get(trial.job.key)
            if not trial.failure:
                trial.history = trial.job.checkpoints.latest().history[:until]
        alive = [trial for trial in alive if not trial.failure]


def _promise(trial: Trial) -> float:
    """A slow learner is behind but still rising, so its latest gain counts as well as its score."""
    halfway = trial.history[_half(len(trial.history)) - 1].val_ap or 0
    return trial.ap + _CREDIT_FOR_RISING * max(0, trial.ap - halfway)


def _half(epochs: int) -> int:
    return math.ceil(epochs / 2)
