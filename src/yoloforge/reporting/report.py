"""The HTML report: one file, with its pictures inside it and no script."""

import csv
from typing import Any

import jinja2

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.evaluation.verdicts import JudgedImage
from yoloforge.files import read_json
from yoloforge.project import Project
from yoloforge.reporting.audit import audit_section
from yoloforge.reporting.plots import data_url, picture_url, training_plot
from yoloforge.reporting.search import trials_table

_WORST_IMAGES = 9
_PICTURE_SIDE = 640


def render_report(project: Project) -> str:
    errors, shape = read_json(project.errors), read_json(project.best_trial)
    settings = read_json(project.run)["params"]
    with project.training_table.open() as file:
        epochs = list(csv.DictReader(file))

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["cell"] = console.cell
    return pages.get_template("report.html").render(
        model=settings["model.name"],
        source=settings["model.weights"] or settings["model.backbone"],
        pretraining=read_json(project.classifier_phases),
        anchor_free=settings["model.anchor_free"],
        anchor_method=read_json(project.anchors)["method"],
        by_side=read_json(project.resolution_metrics),
        shape=shape,
        metrics=read_json(project.metrics),
        class_metrics=read_json(project.class_metrics),
        errors=errors,
        worst={
            name: _worst(Split(project.dataset, name), judged["images"])
            for name, judged in errors["splits"].items()
        },
        audit=audit_section(project, shape["resolution"]),
        search=_search(project) if project.search_summary.exists() else None,
        epochs=len(epochs),
        overflow_boxes=sum(int(epoch["overflow_boxes"]) for epoch in epochs),
        skipped_steps=sum(int(epoch["skipped_steps"]) for epoch in epochs),
        training_plot=data_url("png", training_plot(epochs)),
        anchors_plot=data_url("png", project.anchors_plot.read_bytes()),
        batch_picture=data_url("jpeg", project.batch_picture.read_bytes()),
    )


def _search(project: Project) -> dict[str, Any]:
    search = read_json(project.search_summary)
    header, rows = trials_table(search)
    plots = (project.front_plot, project.settings_plot)
    urls = [data_url("png", plot.read_bytes()) for plot in plots]
    return search | {"header": header, "rows": rows, "plots": urls}


def _worst(split: Split, judged: list[JudgedImage]) -> list[dict[str, Any]]:
    worst = []
    for image in judged[:_WORST_IMAGES]:
        if image["misses"] or image["false_alarms"]:
            url = picture_url(split.image(image["index"]), _PICTURE_SIDE)
            worst.append({**image, "size": split.size(image["index"]), "url": url})
    return worst
