"""`score` and `predict`."""

from collections import Counter
from pathlib import Path
from typing import Any

from yoloforge import console
from yoloforge.deploy.detector import Detector
from yoloforge.deploy.media import RESULTS_FILE, find_media, predict_file
from yoloforge.errors import DatasetError, listing
from yoloforge.evaluation.coco_files import read_for_scoring
from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.scoring import score
from yoloforge.evaluation.verdicts import uncertainty_and_causes
from yoloforge.files import write_json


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


def predict(
    model: Path,
    sources: list[Path],
    confidence: float | None,
    resolution: int | None,
    out: Path | None,
    as_json: bool,
) -> None:
    detector, media = Detector.load(model, resolution), find_media(sources, out)
    results: list[dict[str, Any]] = []
    failures = []
    for path, name in console.track(media.items(), "Detecting", len(media)):
        try:
            results += predict_file(detector, path, confidence, out and out / name)
        except DatasetError as error:
            failures.append(str(error))
    if out:
        write_json(out / RESULTS_FILE, results, indent=None)
    if as_json:
        console.emit_json(results)
    else:
        _show(results, out)
    if failures:
        raise DatasetError(
            f"{len(failures)} of {len(media)} files were not read:{listing(failures)}"
        )


def _show(results: list[dict[str, Any]], out: Path | None) -> None:
    by_file: dict[str, Counter[str]] = {}
    for result in results:
        by_file.setdefault(result["file"], Counter()).update(
            d["label"] for d in result["detections"]
        )
    for file, labels in by_file.items():
        found = ", ".join(f"{count} {label}" for label, count in labels.most_common())
        console.say(f"{file}: {found or 'nothing'}")
    if out:
        console.say(f"Drawn copies and {RESULTS_FILE} are in {out}.")
    else:
        console.say("Add --out DIR for drawn copies, or --json for the boxes.")
