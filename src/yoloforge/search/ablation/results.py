"""What an ablation's finished trials add up to."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from yoloforge.models.cost import cost_of
from yoloforge.search.ablation.plan import Variant
from yoloforge.search.ablation.statistics import difference, mean_of
from yoloforge.training.checkpoint import Epoch
from yoloforge.training.cpu_time import seconds_spent
from yoloforge.training.job import Job
from yoloforge.training.validation import Validator

FORMAT = 1


@dataclass(frozen=True)
class Outcome:
    """Of one variant with one seed. Scores are the last epoch's, on val."""

    job: Job
    history: list[Epoch]
    ap_at: dict[int, float]
    """At further input sizes."""
    seconds: float

    @classmethod
    def of(cls, job: Job, resolutions: Sequence[int], earlier_seconds: float) -> "Outcome":
        ap_at = {}
        for side in resolutions:
            validate = Validator(job.split("val"), side, job.cache)
            ap_at[side] = validate(job.best_network())[0] or 0
        seconds = earlier_seconds + seconds_spent(job.checkpoints.folder)
        return cls(job, job.checkpoints.latest().history, ap_at, seconds)

    @property
    def ap(self) -> float:
        return self.history[-1].val_ap or 0


def summary(variant: Variant, outcomes: list[Outcome], baseline: list[Outcome]) -> dict[str, Any]:
    def compared(values: list[float], theirs: list[float]) -> dict[str, Any]:
        gap = difference(values, theirs)
        verdict = ("better" if gap.mean > 0 else "worse") if gap.excludes_zero else "within noise"
        if [o.history for o in outcomes] == [o.history for o in baseline]:
            verdict = "no change"
        against = {} if outcomes is baseline else {"difference": asdict(gap), "verdict": verdict}
        return {"by_seed": values, **asdict(mean_of(values)), **against}

    cost = cost_of(outcomes[0].job.spec)
    return {
        "name": variant.name,
        "changes": variant.changes,
        "ap": compared([o.ap for o in outcomes], [o.ap for o in baseline]),
        "ap_at": {
            side: compared([o.ap_at[side] for o in outcomes], [o.ap_at[side] for o in baseline])
            for side in outcomes[0].ap_at
        },
        "gflops": round(cost.gflops, 4),
        "parameters": cost.deploy_parameters,
        "seconds": round(statistics.mean(o.seconds for o in outcomes), 1),
    }
