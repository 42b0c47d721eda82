"""`evaluate`."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from yoloforge.cli.check import dataset_params
from yoloforge.cli.predict import load
from yoloforge.data.audit.auditor import audit_for_scoring
from yoloforge.data.shard_writer import coco_labels, write_dataset
from yoloforge.data.source.guards import refuse_edited, refuse_inside_dataset, write_sealed
from yoloforge.errors import YoloforgeError
from yoloforge.inference.split_results import results_in
from yoloforge.project.paths import Results
from yoloforge.report.page import write_report
from yoloforge.stages import ingest, inspect
from yoloforge.stages.scoring import score_splits
from yoloforge.utils import console
from yoloforge.utils.files import write_json

_SETTINGS = ("data.format", "data.classes", "model.resolution")


def evaluate(
    model: str, path: Path, images: Path | None, settings: dict[str, Any], out: Path, as_json: bool
) -> None:
    """Every image of the dataset counts as test."""
    params, labels_file = dataset_params(path, images, settings, _SETTINGS), out / "labels.json"
    refuse_inside_dataset(out, params.data, "--out")
    if out.exists() and any(out.iterdir()) and not labels_file.exists():
        raise YoloforgeError(f"--out {out} has files that it could overwrite; use a new folder")
    detector = load(model, params.model.resolution if "model.resolution" in settings else None)
    spec = detector.spec
    dataset = audit_for_scoring(params.data, spec.classes).at(spec.resolution)
    refuse_edited(labels_file, labels := coco_labels(dataset, "test"), "--out")
    with tempfile.TemporaryDirectory() as shards:
        results = Results(Path(shards), out)
        write_sealed(labels_file, labels)
        write_json(results.audit, dataset.summary())
        write_dataset(dataset, results.dataset)
        scored = score_splits(partial(results_in, detector), results, ["test"])["test"]
        errors = inspect.find_errors(results, ["test"], spec.confidence)
        write_json(results.errors, errors, indent=None)
        write_report(results, spec)
    if as_json:
        console.emit_json(
            scored.scores | {k: errors["splits"]["test"][k] for k in ("errors", "intervals")}
        )
        return
    ingest.show_findings(dataset)
    inspect.show(results, errors)
    console.say(f"The report is {results.report}.")
