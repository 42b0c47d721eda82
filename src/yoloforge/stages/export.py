"""The export stage: from the trained weights to the deployable files, scored on val and timed."""

from pathlib import Path

from yoloforge.data.shards import Split
from yoloforge.export.deployment import Deployment, export_and_measure
from yoloforge.export.exporter import ExportFiles
from yoloforge.integrations.mlflow.tracking import tracked
from yoloforge.project.outputs import link_int8
from yoloforge.project.paths import Project
from yoloforge.training.devices import best_device
from yoloforge.utils import console
from yoloforge.utils.files import write_json
from yoloforge.utils.gpus import find_gpus


def run(project: Project) -> None:
    project.int8_file.unlink(missing_ok=True)
    project.exported_int8.unlink(missing_ok=True)  # Release 0.1.0 wrote a file here, not a link.
    deployment = export_and_measure(
        project.weights,
        Split(project.dataset, "train"),
        Split(project.dataset, "val"),
        project.params.export,
        files=ExportFiles(
            project.exported_weights, project.exported_onnx, project.exported_dynamic
        ),
        int8_file=project.int8_file,
        device=best_device(),
        has_gpu=bool(find_gpus().usable),
    )
    link_int8(project)
    files = {
        "unfused": project.weights,
        "fused": project.exported_weights,
        "ONNX": project.exported_onnx,
        "INT8": project.exported_int8,
    }
    file_names = {name: project.relative(file) for name, file in files.items()}
    write_json(project.int8_loss, deployment.int8_loss)  # DVC does not keep an empty folder.
    write_json(project.exported_spec, deployment.spec.to_metadata())
    write_json(project.exports, deployment.scores(file_names))
    write_json(project.export_latency, deployment.latencies())
    _show(deployment, file_names)
    _track(project, deployment, files)


def _track(project: Project, deployment: Deployment, files: dict[str, Path]) -> None:
    with tracked(project) as run:
        run.log_files(project.exported_weights)
        for name, measured in deployment.measurements.items():
            values = {"val_ap": measured.ap, "bytes": measured.bytes, "latency_ms": measured.ms}
            run.log_results({f"export/{name.lower()}/{key}": v for key, v in values.items()})
            if files[name].suffix == ".onnx":
                run.log_model(files[name], deployment.spec.confidence, project.params)


def _show(deployment: Deployment, file_names: dict[str, str]) -> None:
    header = ["model", f"AP on {deployment.images:,} val images", "MB", "ms an image", "file"]
    rows = [
        (name, measured.ap, f"{measured.bytes / 1e6:.2f}", f"{measured.ms:.2f}", file_names[name])
        for name, measured in deployment.measurements.items()
    ]
    console.table(header, rows)
    spec = deployment.spec
    other_shapes = "" if spec.is_square else " An image of another shape gets an input of its own."
    console.say("The input is {} by {} px.".format(*spec.input_size) + other_shapes)
    if deployment.is_confidence_tuned:
        reason = "which has the best F1 on val"
    else:
        reason = "as val has no hits to choose it by"
    console.say(f"The default confidence is {spec.confidence}, {reason}.")
