"""The trained weights -> the deployable files, each scored on val and timed."""

from dataclasses import replace
from pathlib import Path

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.deploy.detector import Detector
from yoloforge.deploy.export import export, extent_for, inputs
from yoloforge.deploy.measuring import MOST_IMAGES, Measurement, measure
from yoloforge.deploy.runtimes import in_pytorch
from yoloforge.deploy.timing import processor
from yoloforge.errors import ParamsError
from yoloforge.files import write_json
from yoloforge.models.card import Card
from yoloforge.models.storage import load_network, read_card
from yoloforge.project import Project
from yoloforge.reporting.tracking import tracked

FORMAT = 1

_DRIFT_IMAGES = 8

Models = dict[str, tuple[Path, Measurement]]


def run(project: Project) -> None:
    params, trained = project.params.export, load_network(project.weights)
    train, val = (Split(project.dataset, name) for name in ("train", "val"))
    if params.int8 and not val.has_objects:
        raise ParamsError("export.int8: is checked on the val split, which has no boxes; add some")
    if params.rectangle:
        trained.card = replace(trained.card, extent=extent_for(trained.card, train))
    unfused = measure(project.weights, val, Detector(in_pytorch(trained), trained.card))
    if unfused.best_confidence:
        trained.card = replace(trained.card, confidence=unfused.best_confidence)

    samples = list(inputs(train.some_images(_DRIFT_IMAGES), trained.card))
    graph = export(trained, samples, project.exported_weights, project.exported_onnx, params)
    card = read_card(project.exported_weights)
    models = {
        "unfused": (project.weights, unfused),
        "fused": (project.exported_weights, measure(project.exported_weights, val)),
        "ONNX": (project.exported_onnx, as_onnx := measure(project.exported_onnx, val)),
    }
    if params.int8:
        from yoloforge.deploy.quantising import export_int8  # which takes a second to load

        file = project.exported_int8
        models["INT8"] = file, export_int8(graph, card, as_onnx, train, val, file, params)

    _write(project, card, models, min(len(val), MOST_IMAGES))
    _log(project, card, models)
    _show(card, models, is_tuned=bool(unfused.best_confidence))


def _write(project: Project, card: Card, models: Models, images: int) -> None:
    """The times stand apart, since all else comes out the same in every run."""
    rows = {
        name: {"file": str(file), "bytes": own.bytes, "ap": own.ap, "ap50": own.ap50}
        for name, (file, own) in models.items()
    }
    times = {name: own.ms for name, (_, own) in models.items()}
    write_json(project.exported_card, card.to_metadata())
    write_json(project.exports, {"format": FORMAT, "images": images, "models": rows})
    write_json(project.export_latency, {"format": FORMAT, "on": processor(), "ms": times})


def _log(project: Project, card: Card, models: Models) -> None:
    with tracked(project) as run:
        run.log_files(project.exported_weights)
        for name, (file, own) in models.items():
            values = {"val_ap": own.ap, "bytes": own.bytes, "latency_ms": own.ms}
            run.log_results({f"export/{name.lower()}/{key}": v for key, v in values.items()})
            if file.suffix == ".onnx":
                run.log_model(file, card.confidence, project.params)


def _show(card: Card, models: Models, *, is_tuned: bool) -> None:
    rows = [
        (name, own.ap, f"{own.bytes / 1e6:.2f}", f"{own.ms:.2f}", file)
        for name, (file, own) in models.items()
    ]
    console.table(["model", "val AP", "MB", "ms an image", "file"], rows)
    why = "which has the best F1 on val" if is_tuned else "as val has no hits to choose it by"
    console.say("The input is {} by {} px.".format(*card.input_size))
    console.say(f"The default confidence is {card.confidence}, {why}.")
