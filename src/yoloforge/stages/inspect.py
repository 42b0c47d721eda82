"""Predictions and labels -> every error's cause, suspect labels, advice, and the HTML report."""

from collections.abc import Sequence
from typing import Any

from yoloforge.data.records import HELD_OUT, SPLITS
from yoloforge.data.shards import Split
from yoloforge.evaluation.advice import next_steps
from yoloforge.evaluation.label_issues import find_suspects
from yoloforge.evaluation.matching import MATCH_IOU, Matches
from yoloforge.evaluation.verdicts import FORMAT, Counts, inspect_split
from yoloforge.integrations.mlflow.tracking import tracked
from yoloforge.models.spec import ModelSpec
from yoloforge.project.paths import Project, Results
from yoloforge.report.page import write_report
from yoloforge.report.training_section import training_section
from yoloforge.utils import console
from yoloforge.utils.files import read_json, write_json

_COUNTS = list(Counts.__annotations__)


def run(project: Project) -> None:
    spec = ModelSpec.from_metadata(read_json(project.exported_spec), project.exported_spec)
    errors = find_errors(project, HELD_OUT, project.params.inspect.confidence or spec.confidence)
    errors |= _what_to_mend(project, errors["splits"]["val"], spec.resolution)
    write_json(project.errors, errors, indent=None)
    write_report(project, spec, training_section(project))

    with tracked(project) as run:
        # An experiment that changes only this stage has a run too, which would have no scores.
        for name, scores in read_json(project.metrics).items():
            judged = errors["splits"][name]
            lost = {f"ap_lost/{cause}": e["ap_lost"] for cause, e in judged["errors"].items()}
            values = scores | lost | {kind: judged[kind] for kind in _COUNTS}
            run.log_results({f"{name}/{key}": value for key, value in values.items()})
            run.log_result_files(project.labels(name), project.predictions(name))
        run.log_files(project.report)
        named = f", {run.name}," if run.name else ""

    show(project, errors)
    console.say("\nWhat to do next:")
    for number, step in enumerate(errors["advice"], 1):
        console.say(f"  {number}. {step}")
    console.say(
        f"\nThe report is {project.report}. Also:\n"
        f"  yoloforge predict {project.exported_onnx} IMAGES --out DIR\n"
        "  yoloforge view    every error and suspect, in FiftyOne\n"
        f"  yoloforge runs    this run{named} and earlier ones, in MLflow"
    )


def find_errors(results: Results, names: Sequence[str], confidence: float) -> dict[str, Any]:
    """errors.json, with nothing yet to mend."""
    splits = {
        name: inspect_split(
            Matches.of(read_json(results.labels(name)), read_json(results.predictions(name))),
            confidence,
        )
        for name in names
    }
    return {
        "format": FORMAT,
        "confidence": confidence,
        "iou": MATCH_IOU,
        "labels": {name: Split(results.dataset, name).digest for name in SPLITS},
        "advice": [],
        "checked": [],
        "suspects": [],
        "splits": splits,
    }


def _what_to_mend(project: Project, val: dict[str, Any], resolution: int) -> dict[str, Any]:
    """Nothing here reads test."""
    splits = {name: Split(project.dataset, name) for name in ("train", "val")}
    found = {
        "train": read_json(project.fold_predictions),
        "val": read_json(project.predictions("val")),
    }
    checked = [name for name, results in found.items() if results is not None]
    suspects = [s for n in checked for s in find_suspects(Matches.of(splits[n].coco, found[n]), n)]
    suspects.sort(key=lambda suspect: -suspect["score"])
    advice = next_steps(val, splits, suspects, resolution)
    return {"advice": advice, "checked": checked, "suspects": suspects}


def show(results: Results, errors: dict[str, Any]) -> None:
    metrics, rows = read_json(results.metrics), []
    for name, judged in errors["splits"].items():
        scores = [console.ranged(metrics[name][k], judged["intervals"][k]) for k in ("ap", "ap50")]
        rows.append((name, *scores, *(judged[kind] for kind in _COUNTS)))
    console.table(["split", "AP", "AP50", *(kind.replace("_", " ") for kind in _COUNTS)], rows)
    console.say(f"Intervals are 95%. Counts are at confidence {errors['confidence']}.")
    for name, scores in metrics.items():
        if "ap_without_leaks" in scores:
            unseen = console.cell(scores["ap_without_leaks"])
            console.say(
                f"Without the images that leak from an earlier split, {name} AP is {unseen}."
            )
        if "fixed_labels" in scores:
            console.say(
                f"Fixes changed {name}, so its scores are not comparable with earlier ones."
            )
