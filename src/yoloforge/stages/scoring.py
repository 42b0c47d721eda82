"""The scoring of a model on splits, for the evaluate stage and the command of that name."""

from collections.abc import Sequence

from yoloforge.data.shards import Split
from yoloforge.evaluation.coco_scores import CocoScores, score
from yoloforge.inference.split_results import Detect
from yoloforge.project.paths import Results
from yoloforge.utils import console
from yoloforge.utils.files import write_json


def score_splits(detect: Detect, results: Results, names: Sequence[str]) -> dict[str, CocoScores]:
    """Detect in the named splits, write the predictions and metrics, and return the scores."""
    scored = {}
    for name in names:
        split = Split(results.dataset, name)
        predictions = detect(split)
        write_json(results.predictions(name), predictions, indent=None)
        scored[name] = score(split.coco, predictions)
        if fixes := split.coco["info"].get("fixes"):
            scored[name].scores["fixed_labels"] = fixes
        if warning := scored[name].warning:
            console.warn(f"{name}: {warning}")
    write_json(results.metrics, {name: result.scores for name, result in scored.items()})
    write_json(results.class_metrics, {name: result.by_class for name, result in scored.items()})
    return scored
