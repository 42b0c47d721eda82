"""The assembly of errors.json, from splits and a model's detections in them."""

from collections.abc import Mapping

from yoloforge.data.shards import Split
from yoloforge.evaluation.advice import next_steps
from yoloforge.evaluation.errors_document import FORMAT, ErrorsDocument
from yoloforge.evaluation.label_issues import find_suspects
from yoloforge.evaluation.matching import MATCH_IOU, Entries, Matches
from yoloforge.evaluation.verdicts import inspect_split


def inspect_splits(
    splits: Mapping[str, Split], detections: Mapping[str, Entries], confidence: float
) -> ErrorsDocument:
    """Return the errors in each split that `detections` names, with no suspects or advice."""
    return ErrorsDocument(
        format=FORMAT,
        confidence=confidence,
        iou=MATCH_IOU,
        labels={name: split.digest for name, split in splits.items()},
        advice=[],
        checked=[],
        suspects=[],
        splits={
            name: inspect_split(Matches.of(splits[name].coco, results), confidence)
            for name, results in detections.items()
        },
    )


def with_suspects_and_advice(
    errors: ErrorsDocument,
    splits: Mapping[str, Split],
    detections: Mapping[str, Entries],
    resolution: int,
) -> ErrorsDocument:
    """Return `errors` with the suspects of each split that `detections` names, and the next steps.

    Each split's detections must come from a model that never trained on it.
    """
    suspects = [
        suspect
        for name, results in detections.items()
        for suspect in find_suspects(Matches.of(splits[name].coco, results), name)
    ]
    suspects.sort(key=lambda suspect: -suspect["score"])
    advice = next_steps(errors["splits"]["val"], splits, suspects, resolution)
    return {**errors, "advice": advice, "checked": list(detections), "suspects": suspects}
