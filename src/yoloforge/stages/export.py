"""The trained weights -> a fused safetensors file and an ONNX file."""

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.deploy.export import export
from yoloforge.models.storage import load_network
from yoloforge.project import Project
from yoloforge.reporting.tracking import tracked

_DRIFT_IMAGES = 8


def run(project: Project) -> None:
    split = Split(project.dataset, "train")
    spread = range(0, len(split), -(-len(split) // _DRIFT_IMAGES))
    with tracked(project) as run:
        drifts = export(
            load_network(project.weights),
            [split.image(index) for index in spread],
            project.exported_weights,
            project.exported_onnx,
            project.params.export.opset,
        )
        run.log_files(*drifts)
    rows = [
        (str(path), f"{path.stat().st_size / 1e6:.1f} MB", f"{d.box_px:.0e} px", f"{d.score:.0e}")
        for path, d in drifts.items()
    ]
    console.table(["exported", "size", "box drift", "score drift"], rows)
