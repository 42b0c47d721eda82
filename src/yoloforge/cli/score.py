"""The `score` command."""

from pathlib import Path

from yoloforge.evaluation.coco_files import read_for_scoring
from yoloforge.evaluation.coco_scores import score
from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.verdicts import uncertainty_and_causes
from yoloforge.utils import console


def score_files(labels: Path, detections: Path, as_json: bool) -> None:
    """Print the scores, intervals and error causes of a COCO results file."""
    gt, pred = read_for_scoring(labels, detections)
    result = score(gt, pred)
    analysis = uncertainty_and_causes(Matches.of(gt, pred))
    errors = analysis["errors"]
    intervals = analysis["intervals"]
    if result.warning:
        console.warn(result.warning)
    if as_json:
        console.emit_json(result.scores | {"errors": errors, "intervals": intervals})
        return
    rows = [
        (
            name,
            console.ranged(scores["ap"], scores["intervals"]["ap"]),
            console.ranged(scores["ap50"], scores["intervals"]["ap50"]),
        )
        for name, scores in analysis["classes"].items()
    ]
    console.table(["class", "AP", "AP50"], rows)
    console.say("")
    console.table(["cause", "count", "AP50 lost"], [(c, *e.values()) for c, e in errors.items()])
    console.say("")
    scores = [(key, console.ranged(v, intervals.get(key))) for key, v in result.scores.items()]
    console.table(["score", "all classes, with 95% interval"], scores)
