"""`evaluate`."""

import tempfile
from pathlib import Path

from yoloforge import console
from yoloforge.cli.predict import load
from yoloforge.config import DataParams
from yoloforge.data.audit import audit_for_scoring
from yoloforge.data.writing import coco_labels, write_dataset
from yoloforge.errors import YoloforgeError
from yoloforge.files import write_json
from yoloforge.project import Results
from yoloforge.reporting.report import write_report
from yoloforge.stages import evaluate as scoring
from yoloforge.stages import ingest, inspect


def evaluate(model: str, data: DataParams, out: Path, as_json: bool) -> None:
    """Every image of the dataset counts as test."""
    labels = out / "labels.json"
    if out.resolve().is_relative_to(Path(data.source).resolve()):
        raise YoloforgeError(f"--out {out} would write into the dataset; use another folder")
    is_ours = labels.exists() and b'"yoloforge_format"' in labels.read_bytes()
    if out.exists() and any(out.iterdir()) and not is_ours:
        raise YoloforgeError(f"--out {out} has files that it could overwrite; use a new folder")
    detector = load(model)
    card = detector.card
    dataset = audit_for_scoring(data, card.classes).at(card.resolution)
    with tempfile.TemporaryDirectory() as shards:
        results = Results(Path(shards), out)
        write_json(labels, coco_labels(dataset, "test"), indent=None)
        write_json(results.audit, dataset.summary())
        write_dataset(dataset, results.dataset)
        scored = scoring.score_splits(detector, results, ["test"])["test"]
        errors = inspect.find_errors(results, ["test"], card.confidence)
        write_json(results.errors, errors, indent=None)
        write_report(results, card)
    if as_json:
        console.emit_json(
            scored.scores | {k: errors["splits"]["test"][k] for k in ("errors", "intervals")}
        )
        return
    ingest.show_findings(dataset)
    inspect.show(results, errors)
    console.say(f"The report is {results.report}.")
