"""The inspect stage: from predictions and labels to error causes, suspects, advice and report."""

from collections.abc import Sequence

from yoloforge.data.records import HELD_OUT, SPLITS
from yoloforge.data.shards import Split
from yoloforge.evaluation.errors_document import COUNT_KEYS, ErrorsDocument
from yoloforge.evaluation.inspection import inspect_splits, with_suspects_and_advice
from yoloforge.integrations.mlflow.tracking import tracked
from yoloforge.models.spec import ModelSpec
from yoloforge.project.paths import Project, Results
from yoloforge.report.page import write_report
from yoloforge.report.training_section import training_section
from yoloforge.utils import console
from yoloforge.utils.files import read_json, write_json


def run(project: Project) -> None:
    spec = ModelSpec.from_metadata(read_json(project.exported_spec), project.exported_spec)
    errors = find_errors(project, HELD_OUT, project.params.inspect.confidence or spec.confidence)
    errors = _check_labels(project, errors, spec.resolution)
    write_json(project.errors, errors, indent=None)
    write_report(project, spec, training_section(project))
    _record(project, errors)
    show(project, errors)
    _show_next_steps(errors)
    _show_commands(project)


def find_errors(results: Results, names: Sequence[str], confidence: float) -> ErrorsDocument:
    """Return errors.json for the splits with these names, with no suspects or advice."""
    splits = {name: Split(results.dataset, name) for name in SPLITS}
    detections = {name: read_json(results.predictions(name)) for name in names}
    return inspect_splits(splits, detections, confidence)


def _check_labels(project: Project, errors: ErrorsDocument, resolution: int) -> ErrorsDocument:
    """Add the suspects and the advice, for which test is never read."""
    splits = {name: Split(project.dataset, name) for name in ("train", "val")}
    detections = {
        "train": read_json(project.fold_predictions),
        "val": read_json(project.predictions("val")),
    }
    if detections["train"] is None:  # `inspect.folds` is off.
        del detections["train"]
    return with_suspects_and_advice(errors, splits, detections, resolution)


def _record(project: Project, errors: ErrorsDocument) -> None:
    """Log the errors and the report for MLflow, and the scores again.

    An experiment that changes only this stage has a run too, which would have no scores.
    """
    with tracked(project) as run:
        for name, scores in read_json(project.metrics).items():
            judged = errors["splits"][name]
            lost = {f"ap_lost/{cause}": cost["ap_lost"] for cause, cost in judged["errors"].items()}
            values = scores | lost | {key: judged[key] for key in COUNT_KEYS}
            run.log_results({f"{name}/{key}": value for key, value in values.items()})
            run.log_result_files(project.labels(name), project.predictions(name))
        run.log_files(project.report)


def show(results: Results, errors: ErrorsDocument) -> None:
    """Print each split's scores and counts, and what qualifies them."""
    metrics = read_json(results.metrics)
    rows = []
    for name, judged in errors["splits"].items():
        scores = [console.ranged(metrics[name][k], judged["intervals"][k]) for k in ("ap", "ap50")]
        rows.append((name, *scores, *(judged[key] for key in COUNT_KEYS)))
    console.table(["split", "AP", "AP50", *(key.replace("_", " ") for key in COUNT_KEYS)], rows)
    console.say(f"Intervals are 95%. Counts are at confidence {errors['confidence']}.")
    for name, scores in metrics.items():
        if "ap_without_leaks" in scores:
            ap = console.cell(scores["ap_without_leaks"])
            console.say(f"Without the images that leak from an earlier split, {name} AP is {ap}.")
        if "fixed_labels" in scores:
            console.say(
                f"Fixes changed {name}, so its scores are not comparable with earlier ones."
            )


def _show_next_steps(errors: ErrorsDocument) -> None:
    console.say("\nWhat to do next:")
    for number, step in enumerate(errors["advice"], 1):
        console.say(f"  {number}. {step}")


def _show_commands(project: Project) -> None:
    console.say(
        f"\nThe report is {project.report}. Also:\n"
        f"  yoloforge predict {project.exported_onnx} IMAGES --out DIR\n"
        "  yoloforge view    every error and suspect, in FiftyOne\n"
        "  yoloforge runs    this run and earlier ones, in MLflow"
    )
