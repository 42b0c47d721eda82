"""The record of a finished ablation, as it is written to reports/ablations/NAME.json."""

from typing import Any, Literal, NotRequired, TypedDict

FORMAT = 1

AblationVerdict = Literal["better", "worse", "within noise", "no change"]


class IntervalRecord(TypedDict):
    """A mean, and half the width of its 95% confidence interval."""

    mean: float
    margin: float


class ApRecord(IntervalRecord):
    """A variant's val AP at one input size. The baseline's has no difference or verdict."""

    by_seed: list[float]
    difference: NotRequired[IntervalRecord]
    """The variant's mean AP minus the baseline's."""
    verdict: NotRequired[AblationVerdict]


class VariantRecord(TypedDict):
    """A variant's scores and costs."""

    name: str
    changes: dict[str, Any]
    """The settings that differ from the baseline, by dotted name."""
    ap: ApRecord
    ap_at: dict[str, ApRecord]
    """The scores at each input size in `evaluate.resolutions`."""
    gflops: float
    parameters: int
    seconds: float
    """The mean processor time of one training, with any classifier pretraining."""


class AblationRecord(TypedDict):
    """A whole ablation. Its first variant is the baseline."""

    format: int
    seeds: list[int]
    variants: list[VariantRecord]
