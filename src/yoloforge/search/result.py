"""Which of the finished trials wins, and which are worth their cost."""

import math
from dataclasses import dataclass
from typing import Any

from yoloforge.errors import ModelError, listing
from yoloforge.search.trial import Trial

_SEED_NOISE = 0.6
"""AP's deviation between seeds, as a multiple of a binomial standard error over val's boxes."""


@dataclass(frozen=True)
class SearchResult:
    """The Pareto front of a finished search, and its winner."""

    front: list[Trial]
    """The finished trials that score higher than every cheaper one, cheapest first."""
    noise: float
    """The difference in val AP that another seed might make."""

    @classmethod
    def of(cls, trials: list[Trial], cost: str, val_boxes: int) -> "SearchResult":
        """Compare the finished trials by val AP and the named `cost`. Raise if none finished."""
        finished = [trial for trial in trials if trial.is_finished]
        front: list[Trial] = []
        for trial in sorted(finished, key=lambda t: (t.costs[cost], -t.ap, t.number)):
            if not front or trial.ap > front[-1].ap:
                front.append(trial)
        if not front:
            reasons = [f"trial {t.number}: {t.failure}" for t in trials if t.failure]
            raise ModelError(f"no trial of the search finished:{listing(reasons)}")
        best = front[-1].ap
        return cls(front, round(_SEED_NOISE * math.sqrt(best * (1 - best) / val_boxes), 6))

    @property
    def winner(self) -> Trial:
        """The cheapest trial whose val AP is within noise of the best."""
        return next(trial for trial in self.front if trial.ap >= self.front[-1].ap - self.noise)

    def row(self, trial: Trial) -> dict[str, Any]:
        """Return a trial's row of search.csv."""
        if trial is self.winner:
            status = "winner"
        elif trial.is_finished:
            status = "finished"
        else:
            status = "failed" if trial.failure else "stopped"
        on_front = any(trial is member for member in self.front)
        return trial.row(status) | {"front": on_front, "baseline": trial.is_baseline}
