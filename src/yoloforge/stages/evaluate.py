"""The evaluate stage: from the exported model and original images to predictions and scores.

On a machine with no GPU it loads PyTorch only if there are other resolutions to score.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from yoloforge.config.catalogue import input_sides
from yoloforge.data.records import HELD_OUT
from yoloforge.data.shards import Split
from yoloforge.evaluation.coco_scores import CocoScores, Scores, score
from yoloforge.inference.detector import Detector
from yoloforge.inference.split_results import Detect, batched_results_in, results_in
from yoloforge.integrations.mlflow.tracking import metric_names, tracked
from yoloforge.models.spec import ModelSpec
from yoloforge.project.outputs import link_int8
from yoloforge.project.paths import Project
from yoloforge.stages.scoring import score_splits
from yoloforge.utils import console
from yoloforge.utils.files import read_json, write_json
from yoloforge.utils.gpus import find_gpus

if TYPE_CHECKING:
    from yoloforge.models.network import Network

ByResolution = dict[int, dict[str, Scores]]
"""Each held-out split's scores, at each resolution other than the model's own."""


def run(project: Project) -> None:
    link_int8(project)  # DVC may have restored an earlier export without running its stage.
    detect, spec = _exported_model(project)
    scored = score_splits(detect, project, HELD_OUT)
    _write_plots(project, scored["test"])
    by_resolution = _score_other_resolutions(project, spec)
    write_json(project.resolution_metrics, by_resolution)
    _track(project, scored, by_resolution)
    _show(scored, by_resolution)


def _exported_model(project: Project) -> tuple[Detect, ModelSpec]:
    """Load the ONNX file, or on a GPU the safetensors file, which the export found to agree."""
    if find_gpus().usable:
        network = _network(project)
        return partial(batched_results_in, network), network.spec
    detector = Detector.load(project.exported_onnx)
    return partial(results_in, detector), detector.spec


def _network(project: Project, resolution: int | None = None) -> "Network":
    """Load the exported safetensors file on the best device, at its own or another resolution."""
    from yoloforge.models.weights import load_network  # These load PyTorch, which takes seconds.
    from yoloforge.training.devices import best_device

    network = load_network(project.exported_weights).to(best_device())
    network.spec = replace(network.spec, resolution=resolution or network.spec.resolution)
    return network


def _score_other_resolutions(project: Project, spec: ModelSpec) -> ByResolution:
    """Score at the resolutions asked for, and at the smallest and largest that training used."""
    trained = input_sides(spec, read_json(project.run)["params"]["train.augment.multi_scale"])
    sides = {*project.params.evaluate.resolutions, trained[0], trained[-1]} - {spec.resolution}
    splits = [Split(project.dataset, name) for name in HELD_OUT]
    by_resolution = {}
    for side in sorted(sides):
        network = _network(project, side)
        by_resolution[side] = {
            split.name: score(split.coco, batched_results_in(network, split)).scores
            for split in splits
        }
    return by_resolution


def _write_plots(project: Project, test: CocoScores) -> None:
    """Write the data that `dvc plots` draws: each class's AP, and its precision against recall."""
    bars = [{"class": name, "ap": scores["ap"]} for name, scores in test.by_class.items()]
    curves = [
        {"class": name, "recall": step / 100, "precision": precision}
        for name, curve in test.precision_at_50.items()
        for step, precision in enumerate(curve)
    ]
    write_json(project.class_plot, bars, indent=None)
    write_json(project.precision_recall_plot, curves, indent=None)


def _track(project: Project, scored: dict[str, CocoScores], by_resolution: ByResolution) -> None:
    with tracked(project) as run:
        values: Scores = {}
        for split, result in scored.items():
            values |= {f"{split}/{key}": value for key, value in result.scores.items()}
            for name, safe_name in metric_names(result.by_class).items():
                values[f"{split}/class_ap/{safe_name}"] = result.by_class[name]["ap"]
        run.log_results(values)
        for side, splits in by_resolution.items():
            run.log_results({f"{name}/ap_at_{side}_px": s["ap"] for name, s in splits.items()})
        for split, result in scored.items():
            run.set_tag(f"{split}_hash", Split(project.dataset, split).digest)
            if "fixed_labels" in result.scores:
                run.set_tag(f"{split}_labels", "fixed: not comparable with runs of another hash")
        run.log_files(project.metrics, project.class_metrics)


def _show(scored: dict[str, CocoScores], by_resolution: ByResolution) -> None:
    columns = ("ap", "ap50", "ap75", "ar100")
    rows = [(name, *(result.scores[c] for c in columns)) for name, result in scored.items()]
    for name, result in scored.items():
        if "ap_without_leaks" in result.scores:
            without_leaks = (result.scores.get(f"{column}_without_leaks") for column in columns)
            rows.append((f"{name} without leaks", *without_leaks))
    for side, splits in by_resolution.items():
        rows += [(f"{name} at {side} px", *(s[c] for c in columns)) for name, s in splits.items()]
    console.table(["split", *map(str.upper, columns)], rows)
