"""The exported model and the original images -> predictions, scores and plots."""

from dataclasses import replace
from functools import partial

from yoloforge.config.catalogue import input_sides
from yoloforge.data.records import HELD_OUT
from yoloforge.data.shards import Split
from yoloforge.evaluation.coco_scores import CocoScores, Scores, score
from yoloforge.inference.batched import coco_results
from yoloforge.inference.detector import Detector
from yoloforge.inference.split_results import Detect, results_in
from yoloforge.models.weights import load_network, read_spec
from yoloforge.project.outputs import link_int8
from yoloforge.project.paths import Project
from yoloforge.stages.scoring import score_splits
from yoloforge.training.devices import best_device
from yoloforge.utils import console
from yoloforge.utils.files import read_json, write_json
from yoloforge.utils.gpus import find_gpus


def run(project: Project) -> None:
    from yoloforge.integrations.mlflow.tracking import (
        metric_names,  # which the rest can do without
        tracked,
    )

    link_int8(project)  # as after DVC has restored an earlier export
    scored = score_export(project)
    _write_plots(project, scored["test"])
    by_side = _score_at_other_sizes(project)
    write_json(project.resolution_metrics, by_side)
    with tracked(project) as run:
        values: Scores = {}
        for split, result in scored.items():
            values |= {f"{split}/{key}": value for key, value in result.scores.items()}
            for name, safe in metric_names(result.by_class).items():
                values[f"{split}/class_ap/{safe}"] = result.by_class[name]["ap"]
        run.log_results(values)
        for side, splits in by_side.items():
            run.log_results({f"{name}/ap_at_{side}_px": s["ap"] for name, s in splits.items()})
        for name, result in scored.items():
            run.set_tag(f"{name}_hash", Split(project.dataset, name).digest)
            if "fixed_labels" in result.scores:
                run.set_tag(f"{name}_labels", "fixed: not comparable with runs of another hash")
        run.log_files(project.metrics, project.class_metrics)
    _show(scored, by_side)


def score_export(project: Project) -> dict[str, CocoScores]:
    """Scores the ONNX file, or on a GPU the safetensors file, which `export` found to agree."""
    if find_gpus().usable:
        detect = _in_pytorch(project)
    else:
        detect = partial(results_in, Detector.load(project.exported_onnx))
    return score_splits(detect, project, HELD_OUT)


def _in_pytorch(project: Project, resolution: int | None = None) -> Detect:
    network = load_network(project.exported_weights).to(best_device())
    network.spec = replace(network.spec, resolution=resolution or network.spec.resolution)
    return partial(coco_results, network)


def _show(scored: dict[str, CocoScores], by_side: dict[int, dict[str, Scores]]) -> None:
    columns = ("ap", "ap50", "ap75", "ar100")
    rows = [(name, *(result.scores[c] for c in columns)) for name, result in scored.items()]
    for name, result in scored.items():
        if "ap_without_leaks" in result.scores:
            unseen = (result.scores.get(f"{column}_without_leaks") for column in columns)
            rows.append((f"{name} without leaks", *unseen))
    for side, splits in by_side.items():
        rows += [(f"{name} at {side} px", *(s[c] for c in columns)) for name, s in splits.items()]
    console.table(["split", *map(str.upper, columns)], rows)


def _score_at_other_sizes(project: Project) -> dict[int, dict[str, Scores]]:
    """Those asked for, and the smallest and largest that the model was trained at."""
    spec = read_spec(project.exported_weights)
    trained = input_sides(spec, read_json(project.run)["params"]["train.augment.multi_scale"])
    sides = {*project.params.evaluate.resolutions, trained[0], trained[-1]} - {spec.resolution}
    splits, by_side = [Split(project.dataset, name) for name in HELD_OUT], {}
    for side in sorted(sides):
        detect = _in_pytorch(project, side)
        by_side[side] = {s.name: score(s.coco, detect(s)).scores for s in splits}
    return by_side


def _write_plots(project: Project, test: CocoScores) -> None:
    bars = [{"class": name, "ap": scores["ap"]} for name, scores in test.by_class.items()]
    curves = [
        {"class": name, "recall": step / 100, "precision": precision}
        for name, curve in test.precision_at_50.items()
        for step, precision in enumerate(curve)
    ]
    write_json(project.class_plot, bars, indent=None)
    write_json(project.precision_recall_plot, curves, indent=None)
