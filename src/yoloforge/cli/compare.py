"""The `compare` command."""

from pathlib import Path
from typing import Any

from yoloforge.errors import YoloforgeError, few, listing
from yoloforge.evaluation import comparison
from yoloforge.evaluation.coco_files import read_for_scoring
from yoloforge.project.paths import Project, Results
from yoloforge.utils import console
from yoloforge.utils.files import read_json

_LISTED_IMAGES = 5
_ENOUGH_IMAGES = 10


def compare(first: str, second: str, labels: Path | None, split: str | None, as_json: bool) -> None:
    """Print how the second model's scores differ from the first's, on the same labels."""
    are_files = [_is_results_file(name) for name in (first, second)]
    if labels and not any(are_files):
        raise YoloforgeError("--labels is for results files; a run or a project has its own")
    if labels and split and all(are_files):
        raise YoloforgeError("--split chooses among a project's labels; leave it or --labels out")
    split = split or "val"
    old, new = (_read_side(name, labels, split) for name in (first, second))
    same_labels = comparison.same_labels(old[0], new[0])
    if not same_labels and not all("sha256" in i for i in old[0]["images"] + new[0]["images"]):
        raise YoloforgeError("--labels goes with two results files, and not with a run")
    common = comparison.on_common_labels(old, new)
    if not common.labels["annotations"]:
        raise YoloforgeError(
            f"{first} and {second} have no {split} image in common with a class that both know"
        )
    result = comparison.compare(common.labels, common.first, common.second)
    result |= {"same_labels": same_labels, "renamed": common.renamed, "left_out": common.left_out}
    if as_json:
        console.emit_json(result)
    else:
        _show(result, second)


def _is_results_file(name: str) -> bool:
    return Path(name).is_file() or name.lower().endswith(".json")


def _read_side(name: str, labels: Path | None, split: str) -> comparison.LabelsAndDetections:
    """Return the labels and detections of a results file, a project's folder or a run's name."""
    path = Path(name)
    if path.is_dir():
        results = Results(path / "build/dataset", path / "reports")
        if not results.predictions(split).exists():
            raise YoloforgeError(
                f"{path} has no {results.predictions(split)}; run `dvc repro` there"
            )
        return read_json(results.labels(split)), read_json(results.predictions(split))
    if _is_results_file(name):
        if labels is None and not Path("params.yaml").exists():
            raise YoloforgeError(f"{path} needs the labels that it is for; give --labels FILE")
        return read_for_scoring(labels or Project().labels(split), path)
    from yoloforge.integrations.mlflow.store import TrackingStore

    return TrackingStore(Project()).result(name, split)


def _verdict(low: float, high: float, image_count: int) -> str:
    """Return what the second model is, by the interval of its difference from the first."""
    if image_count < _ENOUGH_IMAGES:
        return "too few images to say"
    if low > 0:
        return "better"
    return "worse" if high < 0 else "within noise"


def _show(result: dict[str, Any], second: str) -> None:
    if not result["same_labels"]:
        console.say(
            "Their own scores are not comparable, since their labels differ. Here both are "
            f"scored on the labels of {second}, in the {result['images']:,} images that they share."
        )
    renamed = [f"{old} as {new}" for old, new in result["renamed"].items()]
    if renamed:
        console.say(f"The first's classes count under the second's names: {few(renamed)}.")
    for side, names in result["left_out"].items():
        if names:
            console.say(f"Left out of the verdict, as only the {side} knows them: {few(names)}.")
    rows = []
    for name, score in result["scores"].items():
        if score["interval"]:
            low, high = score["interval"]
            difference = f"{score['difference']:+.3f}"
            interval = f"{low:+.3f} to {high:+.3f}"
            verdict = _verdict(low, high, result["images"])
            rows.append((name, score["first"], score["second"], difference, interval, verdict))
    console.table(["score", "first", "second", "difference", "95% interval", "the second is"], rows)
    console.say("The interval is over images. Another seed would move each model as well.")
    for way in ("better", "worse"):
        lines = ["{}: from {} to {} errors".format(i["file"], *i["errors"]) for i in result[way]]
        console.say(f"Images that got {way} ({len(lines):,}):{listing(lines, _LISTED_IMAGES)}")
