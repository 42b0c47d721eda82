"""The trained weights -> the deployable files, each scored on val and timed."""

import math
from dataclasses import replace
from pathlib import Path

from yoloforge.data.shards import Split
from yoloforge.errors import ParamsError
from yoloforge.evaluation.average_precision import best_confidence
from yoloforge.evaluation.matching import Matches
from yoloforge.export.exporter import ExportFiles, export, shaped_graph
from yoloforge.export.latency import processor
from yoloforge.export.measurement import (
    MOST_IMAGES,
    Measurement,
    images_for_a_cpu,
    measure,
    measure_network,
)
from yoloforge.inference.batched import coco_results
from yoloforge.models.cost import cost_of
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import load_network
from yoloforge.project.outputs import link_int8
from yoloforge.project.paths import Project
from yoloforge.training.devices import best_device
from yoloforge.utils import console
from yoloforge.utils.files import write_json
from yoloforge.utils.gpus import find_gpus

FORMAT = 1

_DRIFT_IMAGES = 8

Models = dict[str, tuple[Path, Measurement]]


def run(project: Project) -> None:
    from yoloforge.integrations.mlflow.tracking import (
        tracked,  # so that `write_exports` needs no MLflow
    )

    spec, models = write_exports(project)
    with tracked(project) as run:
        run.log_files(project.exported_weights)
        for name, (file, own) in models.items():
            values = {"val_ap": own.ap, "bytes": own.bytes, "latency_ms": own.ms}
            run.log_results({f"export/{name.lower()}/{key}": v for key, v in values.items()})
            if file.suffix == ".onnx":
                run.log_model(file, spec.confidence, project.params)


def write_exports(project: Project) -> tuple[ModelSpec, Models]:
    """Writes, scores and times each file.

    With a GPU, only the ONNX file runs on the CPU, on as many images as that has time for.
    """
    params, trained, device = project.params.export, load_network(project.weights), best_device()
    train, val = (Split(project.dataset, name) for name in ("train", "val"))
    if params.int8 and not val.has_objects:
        raise ParamsError("export.int8: is checked on the val split, which has no boxes; add some")
    for earlier in (project.int8_file, project.exported_int8):  # which 0.1.0 wrote as a file
        earlier.unlink(missing_ok=True)
    graph = shaped_graph(trained, train, params)

    spread = val.spread(MOST_IMAGES)
    results = coco_results(trained.to(device), val, spread)
    confidence = best_confidence(Matches.of(val.part(spread), results))
    trained.spec = replace(trained.spec, confidence=confidence or trained.spec.confidence)
    files = ExportFiles(project.exported_weights, project.exported_onnx, project.exported_dynamic)
    export(trained.cpu(), graph, list(train.some_images(_DRIFT_IMAGES)), files, nms=params.nms)

    if find_gpus().usable and not params.int8:  # whose small loss takes many images to tell
        spread = spread[:: math.ceil(len(spread) / images_for_a_cpu(trained.spec)) or 1]
    fused = load_network(files.weights)
    fused_results = coco_results(fused.to(device), val, spread)
    models = {
        "unfused": (
            project.weights,
            measure_network(project.weights, trained, val, spread, results),
        ),
        "fused": (files.weights, measure_network(files.weights, fused, val, spread, fused_results)),
        "ONNX": (files.onnx, as_onnx := measure(files.onnx, val, spread)),
    }
    loss = None
    if params.int8:
        from yoloforge.export.int8 import export_int8  # which takes a second to load

        in_int8 = export_int8(graph, fused.spec, as_onnx, train, val, project.int8_file, params)
        models["INT8"] = project.exported_int8, in_int8
        loss = round((as_onnx.ap or 0) - (in_int8.ap or 0), 6)
        link_int8(project)
    write_json(project.int8_loss, loss)  # DVC does not keep an empty folder

    _write(project, fused.spec, models, len(spread))
    _show(fused.spec, models, len(spread), is_tuned=bool(confidence))
    return fused.spec, models


def _write(project: Project, spec: ModelSpec, models: Models, images: int) -> None:
    """The times stand apart, since all else comes out the same in every run."""
    rows = {
        name: {"file": project.relative(file), "bytes": own.bytes, "ap": own.ap, "ap50": own.ap50}
        for name, (file, own) in models.items()
    }
    times = {name: own.ms for name, (_, own) in models.items()}
    cost = cost_of(spec)
    costs = {"gflops": round(cost.gflops, 4), "parameters": cost.deploy_parameters}
    write_json(project.exported_spec, spec.to_metadata())
    write_json(project.exports, {"format": FORMAT, "images": images, "models": rows} | costs)
    write_json(project.export_latency, {"format": FORMAT, "on": processor(), "ms": times})


def _show(spec: ModelSpec, models: Models, images: int, *, is_tuned: bool) -> None:
    rows = [
        (name, own.ap, f"{own.bytes / 1e6:.2f}", f"{own.ms:.2f}", file)
        for name, (file, own) in models.items()
    ]
    console.table(["model", f"AP on {images:,} val images", "MB", "ms an image", "file"], rows)
    why = "which has the best F1 on val" if is_tuned else "as val has no hits to choose it by"
    others = "" if spec.is_square else " An image of another shape gets an input of its own."
    console.say("The input is {} by {} px.".format(*spec.input_size) + others)
    console.say(f"The default confidence is {spec.confidence}, {why}.")
