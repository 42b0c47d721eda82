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
"""A function that trains each job up to an epoch, and returns the failures by job key."""

_FINALISTS = 4
_MAX_CUTS = 4
_GRACE_STEPS = 100
"""The steps before which no early round ends.

Earlier scores say more about how soon a model starts to learn than how far it will get.
"""
_CREDIT_FOR_RISING = 0.5


def round_ends(epochs: int, steps_per_epoch: int) -> list[int]:
    """Return the epochs at which a round may end (the rungs), each about twice the one before."""
    earlier = (math.ceil(epochs / 2**cuts) for cuts in range(2, _MAX_CUTS + 1))
    fair = [epoch for epoch in earlier if epoch * steps_per_epoch >= _GRACE_STEPS]
    return sorted({*fair, _half(epochs), epochs})


def scored_epochs(ends: Sequence[int]) -> tuple[int, ...]:
    """Return the epochs whose val AP `halve` reads, and which trials must therefore validate."""
    return tuple(sorted({*ends, *map(_half, ends[:-1])}))


def rounds(trials: int, ends: Sequence[int]) -> list[tuple[int, int]]:
    """Return each round's number of trials and its last epoch."""
    excess = max(1, trials / _FINALISTS)
    min_cuts = 1 if trials > _FINALISTS else 0
    cuts = min(max(round(math.log2(excess)), min_cuts), len(ends) - 1)
    survivors = [round(_FINALISTS * excess ** (left / cuts)) for left in reversed(range(cuts))]
    return list(zip([trials, *survivors], ends[-cuts - 1 :], strict=True))


def halve(trials: list[Trial], plan: Sequence[tuple[int, int]], run_round: RunRound) -> None:
    """Run the rounds of `plan`, and fill in each trial's history. The baseline is never stopped."""
    alive = trials
    for survivors, last_epoch in plan:
        if len(alive) > survivors:
            alive = sorted(alive, key=lambda t: (not t.is_baseline, -_ranking_score(t), t.number))
            alive = alive[:survivors]
        # Starting the costliest first lets the trials of a round end together.
        costliest_first = sorted(alive, key=lambda trial: -trial.costs["gflops"])
        failures = run_round([trial.job for trial in costliest_first], last_epoch)
        for trial in alive:
            trial.failure = failures.get(trial.job.key)
            if not trial.failure:
                trial.history = trial.job.checkpoints.latest().history[:last_epoch]
        alive = [trial for trial in alive if not trial.failure]


def _ranking_score(trial: Trial) -> float:
    """Return the score that trials are ranked by: val AP, plus part of its recent gain.

    The gain counts because a slow learner is behind but still rising.
    """
    halfway = trial.history[_half(len(trial.history)) - 1].val_ap or 0
    return trial.ap + _CREDIT_FOR_RISING * max(0, trial.ap - halfway)


def _half(epochs: int) -> int:
    return math.ceil(epochs / 2)
