"""The scores of an ablation's finished trials, and their comparison with the baseline."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from yoloforge.models.cost import cost_of
from yoloforge.search.ablation.plan import Plan, Variant
from yoloforge.search.ablation.record import (
    FORMAT,
    AblationRecord,
    AblationVerdict,
    ApRecord,
    VariantRecord,
)
from yoloforge.search.ablation.statistics import Estimate, difference, mean_of
from yoloforge.training.checkpoint import Epoch
from yoloforge.training.cpu_time import seconds_spent
from yoloforge.training.job import Job
from yoloforge.training.validation import Validator


@dataclass(frozen=True)
class Outcome:
    """The result of one variant with one seed. Scores are the last epoch's, on val."""

    job: Job
    history: list[Epoch]
    ap_at: dict[int, float]
    """The val AP at each further input size."""
    seconds: float

    @classmethod
    def of(cls, job: Job, resolutions: Sequence[int], earlier_seconds: float) -> "Outcome":
        """Score a finished job. `earlier_seconds` is the time of any classifier pretraining."""
        ap_at = {}
        for side in resolutions:
            validate = Validator(job.split("val"), side, job.cache)
            ap_at[side] = validate(job.best_network())[0] or 0
        seconds = earlier_seconds + seconds_spent(job.checkpoints.folder)
        return cls(job, job.checkpoints.latest().history, ap_at, seconds)

    @property
    def ap(self) -> float:
        return self.history[-1].val_ap or 0


def ablation_record(plan: Plan, outcomes: list[list[Outcome]]) -> AblationRecord:
    """Compare every variant with the baseline. `outcomes` is by variant, and then by seed."""
    variants = [
        summarise_variant(variant, by_seed, baseline=outcomes[0])
        for variant, by_seed in zip(plan.variants, outcomes, strict=True)
    ]
    return {"format": FORMAT, "seeds": list(plan.seeds), "variants": variants}


def summarise_variant(
    variant: Variant, outcomes: list[Outcome], baseline: list[Outcome]
) -> VariantRecord:
    """Return a variant's scores over its seeds, their differences from the baseline, and costs."""
    is_unchanged = [o.history for o in outcomes] == [o.history for o in baseline]

    def compare(aps: list[float], baseline_aps: list[float]) -> ApRecord:
        estimate = mean_of(aps)
        record: ApRecord = {"by_seed": aps, "mean": estimate.mean, "margin": estimate.margin}
        if outcomes is not baseline:
            gap = difference(aps, baseline_aps)
            record["difference"] = {"mean": gap.mean, "margin": gap.margin}
            record["verdict"] = "no change" if is_unchanged else _verdict(gap)
        return record

    cost = cost_of(outcomes[0].job.spec)
    return {
        "name": variant.name,
        "changes": variant.changes,
        "ap": compare([o.ap for o in outcomes], [o.ap for o in baseline]),
        "ap_at": {
            str(side): compare([o.ap_at[side] for o in outcomes], [o.ap_at[side] for o in baseline])
            for side in outcomes[0].ap_at
        },
        "gflops": round(cost.gflops, 4),
        "parameters": cost.deploy_parameters,
        "seconds": round(statistics.mean(o.seconds for o in outcomes), 1),
    }


def _verdict(gap: Estimate) -> AblationVerdict:
    if not gap.excludes_zero:
        return "within noise"
    return "better" if gap.mean > 0 else "worse"
