"""The trained weights -> a fused safetensors file and an ONNX file."""

from dataclasses import replace

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.deploy.export import export
from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.precision import best_confidence
from yoloforge.files import write_json
from yoloforge.models.network import Network
from yoloforge.models.storage import load_network
from yoloforge.project import Project
from yoloforge.reporting.tracking import tracked
from yoloforge.training.devices import best_device
from yoloforge.training.validation import coco_results

_DRIFT_IMAGES = 8


def run(project: Project) -> None:
    split = Split(project.dataset, "train")
    spread = range(0, len(split), -(-len(split) // _DRIFT_IMAGES))
    network = load_network(project.weights)
    if confidence := _best_confidence(network, project):
        network.card = replace(network.card, confidence=confidence)
    with tracked(project) as run:
        drifts = export(
            network,
            [split.image(index) for index in spread],
            project.exported_weights,
            project.exported_onnx,
            project.params.export.opset,
        )
        run.log_files(*drifts)
    write_json(project.exported_card, network.card.to_metadata())
    rows = [
        (str(path), f"{path.stat().st_size / 1e6:.1f} MB", f"{d.box_px:.0e} px", f"{d.score:.0e}")
        for path, d in drifts.items()
    ]
    console.table(["exported", "size", "box drift", "score drift"], rows)
    why = "which has the best F1 on val" if confidence else "as val has no hits to choose it by"
    console.say(f"Its default confidence is {network.card.confidence}, {why}.")


def _best_confidence(network: Network, project: Project) -> float | None:
    val, on_device = Split(project.dataset, "val"), network.fused().to(best_device())
    results = coco_results(on_device, val, project.cache, range(len(val)))
    return best_confidence(Matches.of(val.coco, results))
