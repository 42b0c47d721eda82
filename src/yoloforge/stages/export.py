"""The trained weights -> the deployable files, each scored on val and timed."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from PIL import Image

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.deploy import timing
from yoloforge.deploy.detector import Detector
from yoloforge.deploy.export import export, extent_for, inputs
from yoloforge.deploy.onnx_files import save_onnx
from yoloforge.deploy.runtimes import in_pytorch
from yoloforge.errors import ModelError, ParamsError
from yoloforge.evaluation.detections import SCORING_CONFIDENCE
from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.precision import best_confidence, standard_aps
from yoloforge.files import replacing, write_json
from yoloforge.models.card import Card
from yoloforge.models.storage import load_network
from yoloforge.project import Project
from yoloforge.reporting.tracking import tracked

FORMAT = 1

_DRIFT_IMAGES, _CALIBRATION_IMAGES, _SCORED_IMAGES = 8, 128, 500
_TIMING_S = 0.3

Row = dict[str, Any]


def run(project: Project) -> None:
    params, trained = project.params.export, load_network(project.weights)
    train, val = (Split(project.dataset, name) for name in ("train", "val"))
    if params.int8 and not val.has_objects:
        raise ParamsError("export.int8: is checked on the val split, which has no boxes; add some")
    if params.rectangle:
        trained.card = replace(trained.card, extent=extent_for(trained.card, train))
    unfused = Detector(in_pytorch(trained), trained.card)
    if confidence := best_confidence(matches := _matches(unfused, val, "unfused")):
        trained.card = replace(trained.card, confidence=confidence)

    samples = list(inputs(_images(train, _DRIFT_IMAGES), trained.card))
    graph = export(trained, samples, project.exported_weights, project.exported_onnx, params)
    write_json(project.exported_card, (card := trained.fused().card).to_metadata())
    files = {"unfused": project.weights, "fused": project.exported_weights}
    files["ONNX"] = project.exported_onnx
    scores = {"unfused": standard_aps(matches)}
    scores |= {name: _scores(files[name], val, name) for name in ("fused", "ONNX")}
    if params.int8:
        files["INT8"] = project.exported_int8
        scores["INT8"] = _quantise(project, graph, card, scores["ONNX"]["ap"])

    rows = {
        name: {"file": str(path), "bytes": path.stat().st_size, **scores[name]}
        for name, path in files.items()
    }
    ms = {}
    for name, path in files.items():
        runtime = (unfused if name == "unfused" else Detector.load(path)).runtime
        ms[name] = timing.milliseconds(lambda: runtime(samples[0]), _TIMING_S)  # noqa: B023
    write_json(project.exports, {"format": FORMAT, "images": matches.images, "models": rows})
    write_json(project.export_latency, {"format": FORMAT, "on": timing.processor(), "ms": ms})
    _log(project, card, rows, ms)
    _show(card, rows, ms, is_tuned=bool(confidence))


def _images(split: Split, most: int) -> Iterator[Image.Image]:
    return map(split.image, split.spread(most))


def _matches(detector: Detector, val: Split, name: str) -> Matches:
    indices, results = val.spread(_SCORED_IMAGES), []
    for index in console.track(indices, f"Scoring the {name} model", len(indices)):
        found = detector(val.image(index), SCORING_CONFIDENCE)
        results += found.as_coco(val.images[index]["id"], val.class_ids)
    return Matches.of(val.part(indices), results)


def _scores(file: Path, val: Split, name: str) -> Row:
    return standard_aps(_matches(Detector.load(file), val, name))


def _quantise(project: Project, graph: onnx.ModelProto, card: Card, float_ap: float | None) -> Row:
    from yoloforge.deploy.quantising import quantised  # which takes a second to load

    params = project.params.export
    images = _images(Split(project.dataset, "train"), _CALIBRATION_IMAGES)
    batches = inputs(console.track(images, "Calibrating", None), card)
    with replacing(project.exported_int8) as draft:
        save_onnx(quantised(graph, batches), card, draft, nms=params.nms)
        scores = _scores(draft, Split(project.dataset, "val"), "INT8")
        if (lost := (float_ap or 0) - (scores["ap"] or 0)) > params.int8_max_loss:
            raise ModelError(
                f"INT8 loses {lost:.4f} of val AP ({float_ap:.4f} to {scores['ap']:.4f}), and the "
                f"limit is {params.int8_max_loss:g}; raise export.int8_max_loss, or set "
                "export.int8 to false"
            )
    return scores


def _log(project: Project, card: Card, rows: dict[str, Row], ms: dict[str, float]) -> None:
    with tracked(project) as run:
        run.log_files(project.exported_weights)
        for name, row in rows.items():
            values = {"val_ap": row["ap"], "bytes": row["bytes"], "latency_ms": ms[name]}
            run.log_results({f"export/{name.lower()}/{key}": v for key, v in values.items()})
            if row["file"].endswith(".onnx"):
                run.log_model(Path(row["file"]), card.confidence, project.params)


def _show(card: Card, rows: dict[str, Row], ms: dict[str, float], *, is_tuned: bool) -> None:
    console.table(
        ["model", "val AP", "MB", "ms an image", "file"],
        [
            (name, row["ap"], f"{row['bytes'] / 1e6:.2f}", f"{ms[name]:.2f}", row["file"])
            for name, row in rows.items()
        ],
    )
    why = "which has the best F1 on val" if is_tuned else "as val has no hits to choose it by"
    console.say("The input is {} by {} px.".format(*card.input_size))
    console.say(f"The default confidence is {card.confidence}, {why}.")
