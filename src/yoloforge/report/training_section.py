"""The report's sections on how the model was made: anchors, search, training and export."""

import csv
from typing import Any

from yoloforge.config.named_starts import with_credit
from yoloforge.evaluation.collapse import collapse
from yoloforge.export.records import read_export_latencies, read_export_scores
from yoloforge.models.anchors_file import read_anchors
from yoloforge.project.paths import Project
from yoloforge.project.search_summary import read_search_summary
from yoloforge.report.plots import data_url, training_plot
from yoloforge.report.search_section import trials_table
from yoloforge.utils.files import read_json


def training_section(project: Project) -> dict[str, Any]:
    """Return what training.html shows."""
    settings = read_json(project.run)["params"]
    source = settings["model.weights"] or settings["model.backbone"]
    with project.training_table.open() as file:
        epochs = list(csv.DictReader(file))
    return {
        "source": source and with_credit(source),
        "pretraining": read_json(project.classifier_phases),
        "anchor_method": read_anchors(project.anchors)["method"],
        "by_side": read_json(project.resolution_metrics),
        "shape": read_json(project.best_trial),
        "search": _search(project) if project.search_summary.exists() else None,
        "exports": read_export_scores(project.exports),
        "latency": read_export_latencies(project.export_latency),
        "epochs": len(epochs),
        "collapse": collapse([float(epoch["val_ap"] or 0) for epoch in epochs]),
        "overflow_boxes": sum(int(epoch["overflow_boxes"]) for epoch in epochs),
        "skipped_steps": sum(int(epoch["skipped_steps"]) for epoch in epochs),
        "training_plot": data_url("png", training_plot(epochs)),
        "anchors_plot": data_url("png", project.anchors_plot.read_bytes()),
        "batch_picture": data_url("jpeg", project.batch_picture.read_bytes()),
    }


def _search(project: Project) -> dict[str, Any]:
    search = read_search_summary(project.search_summary)
    header, rows = trials_table(search)
    plots = (project.front_plot, project.settings_plot)
    urls = [data_url("png", plot.read_bytes()) for plot in plots]
    return {**search, "header": header, "rows": rows, "plots": urls}
