"""`score`."""

from pathlib import Path

from yoloforge.evaluation.coco_files import read_for_scoring
from yoloforge.evaluation.coco_scores import score
from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.verdicts import uncertainty_and_causes
from yoloforge.utils import console


def score_files(labels: Path, detections: Path, as_json: bool) -> None:
    truth, found = read_for_scoring(labels, detections)
    result, insight = score(truth, found), uncertainty_and_causes(Matches.of(truth, found))
    errors, intervals = insight["errors"], insight["intervals"]
    if result.warning:
        console.warn(result.warning)
    if as_json:
        console.emit_json(result.scores | {"errors": errors, "intervals": intervals})
        return
    rows = [
        (name, *(console.ranged(own[key], own["intervals"][key]) for key in ("ap", "ap50")))
        for name, own in insight["classes"].items()
    ]
    console.table(["class", "AP", "AP50"], rows)
    console.say("")
    console.table(["cause", "count", "AP50 lost"], [(c, *e.values()) for c, e in errors.items()])
    console.say("")
    scores = [(key, console.ranged(v, intervals.get(key))) for key, v in result.scores.items()]
    console.table(["score", "all classes, with 95% interval"], scores)
