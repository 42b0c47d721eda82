"""The exported ONNX model and the original images -> predictions, scores and plots."""

from collections.abc import Sequence

from yoloforge import console
from yoloforge.config import input_sides
from yoloforge.data.records import HELD_OUT
from yoloforge.data.store import Split
from yoloforge.deploy.detector import Detector
from yoloforge.deploy.results import results_in
from yoloforge.evaluation.scoring import Scored, Scores, score
from yoloforge.files import read_json, write_json
from yoloforge.models.card import Card
from yoloforge.project import Project, Results
from yoloforge.reporting.tracking import Run, metric_names, tracked


def run(project: Project) -> None:
    detector = Detector.load(project.exported_onnx)
    scored = score_splits(detector, project, HELD_OUT)
    _write_plots(project, scored["test"])
    by_side = _score_at_other_sizes(project, detector.card)
    write_json(project.resolution_metrics, by_side)
    with tracked(project) as run:
        _log(run, scored)
        for side, splits in by_side.items():
            run.log_results({f"{name}/ap_at_{side}_px": s["ap"] for name, s in splits.items()})
        for name, result in scored.items():
            run.set_tag(f"{name}_hash", Split(project.dataset, name).digest)
            if "fixed_labels" in result.scores:
                run.set_tag(f"{name}_labels", "fixed: not comparable with runs of another hash")
        run.log_files(project.metrics, project.class_metrics)

    columns = ("ap", "ap50", "ap75", "ar100")
    rows = [(name, *(result.scores[c] for c in columns)) for name, result in scored.items()]
    for name, result in scored.items():
        if "ap_without_leaks" in result.scores:
            unseen = (result.scores.get(f"{column}_without_leaks") for column in columns)
            rows.append((f"{name} without leaks", *unseen))
    for side, splits in by_side.items():
        rows += [(f"{name} at {side} px", *(s[c] for c in columns)) for name, s in splits.items()]
    console.table(["split", *map(str.upper, columns)], rows)


def score_splits(detector: Detector, results: Results, names: Sequence[str]) -> dict[str, Scored]:
    scored = {}
    for name in names:
        split = Split(results.dataset, name)
        found = results_in(detector, split)
        write_json(results.predictions(name), found, indent=None)
        scored[name] = score(split.coco, found)
        if fixes := split.coco["info"].get("fixes"):
            scored[name].scores["fixed_labels"] = fixes
        if warning := scored[name].warning:
            console.warn(f"{name}: {warning}")
    write_json(results.metrics, {name: result.scores for name, result in scored.items()})
    write_json(results.class_metrics, {name: result.by_class for name, result in scored.items()})
    return scored


def _score_at_other_sizes(project: Project, card: Card) -> dict[int, dict[str, Scores]]:
    """Those asked for, and the smallest and largest that the model was trained at."""
    trained = input_sides(card, read_json(project.run)["params"]["train.augment.multi_scale"])
    sides = {*project.params.evaluate.resolutions, trained[0], trained[-1]} - {card.resolution}
    splits, by_side = [Split(project.dataset, name) for name in HELD_OUT], {}
    for side in sorted(sides):
        detector = Detector.load(project.exported_weights, resolution=side)
        by_side[side] = {s.name: score(s.coco, results_in(detector, s)).scores for s in splits}
    return by_side


def _write_plots(project: Project, test: Scored) -> None:
    bars = [{"class": name, "ap": scores["ap"]} for name, scores in test.by_class.items()]
    curves = [
        {"class": name, "recall": step / 100, "precision": precision}
        for name, curve in test.precision_at_50.items()
        for step, precision in enumerate(curve)
    ]
    write_json(project.class_plot, bars, indent=None)
    write_json(project.precision_recall_plot, curves, indent=None)


def _log(run: Run, scored: dict[str, Scored]) -> None:
    values: Scores = {}
    for split, result in scored.items():
        values |= {f"{split}/{key}": value for key, value in result.scores.items()}
        for name, safe in metric_names(result.by_class).items():
            values[f"{split}/class_ap/{safe}"] = result.by_class[name]["ap"]
    run.log_results(values)
