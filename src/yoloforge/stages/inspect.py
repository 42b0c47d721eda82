"""Predictions and labels -> a verdict for every box, and the HTML report."""

from yoloforge import console
from yoloforge.data.records import HELD_OUT
from yoloforge.data.store import Split
from yoloforge.evaluation.verdicts import FORMAT, MATCH_IOU, Counts, judge, summarise
from yoloforge.files import read_json, write_bytes, write_json
from yoloforge.project import Project
from yoloforge.reporting.report import render_report
from yoloforge.reporting.tracking import tracked


def run(project: Project) -> None:
    confidence, splits = project.params.inspect.confidence, {}
    for name in HELD_OUT:
        split = Split(project.dataset, name)
        images = judge(split.coco, read_json(project.predictions(name)), confidence)
        splits[name] = summarise(images, split.class_ids)
    document = {"format": FORMAT, "confidence": confidence, "iou": MATCH_IOU, "splits": splits}
    write_json(project.errors, document, indent=None)
    write_bytes(project.report, render_report(project).encode())

    kinds = list(Counts.__annotations__)
    metrics = read_json(project.metrics)
    with tracked(project) as run:
        # An experiment that changes only this stage has a run too, which would have no scores.
        run.log_results({f"{name}/{k}": v for name in metrics for k, v in metrics[name].items()})
        run.log_results({f"{name}/{kind}": splits[name][kind] for name in splits for kind in kinds})
        run.log_files(project.report)

    console.table(
        ["split", "AP", "AP50", *(kind.replace("_", " ") for kind in kinds)],
        [
            (name, metrics[name]["ap"], metrics[name]["ap50"], *(judged[kind] for kind in kinds))
            for name, judged in splits.items()
        ],
    )
    for name, scores in metrics.items():
        if "ap_without_leaks" in scores:
            unseen = console.cell(scores["ap_without_leaks"])
            console.say(
                f"Without the images that leak from an earlier split, {name} AP is {unseen}."
            )
    console.say(
        f"\nOpen {project.report} for the scores and the worst images. Then:\n"
        f"  yoloforge predict {project.exported_onnx} IMAGES --out DIR\n"
        "  yoloforge view    every verdict, in FiftyOne\n"
        "  yoloforge runs    this run and earlier ones, in MLflow"
    )
