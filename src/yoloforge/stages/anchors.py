"""The training boxes -> anchors."""

from dataclasses import asdict

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.files import write_bytes, write_json
from yoloforge.models.families import FAMILIES, STOCK_RESOLUTION
from yoloforge.project import Project
from yoloforge.reporting.plots import anchors_plot
from yoloforge.training.anchors import box_sizes, fit_anchors

FORMAT = 1


def run(project: Project) -> None:
    params, sizes_wh = project.params, box_sizes(Split(project.dataset, "train"))
    stock = FAMILIES[params.model.name].stock_anchors
    sets = fit_anchors(sizes_wh, stock, params.anchors.generations, params.seed)
    document = {
        "format": FORMAT,
        "resolution": STOCK_RESOLUTION,
        "anchors": sets["refined"].anchors,
        "sets": {name: asdict(rated) for name, rated in sets.items()},
    }
    write_json(project.anchors, document)
    write_bytes(project.anchors_plot, anchors_plot(sizes_wh.numpy(), document))
    rows = [(name, rated.mean_iou, rated.best_possible_recall) for name, rated in sets.items()]
    console.table(["anchors", "mean IoU", "best possible recall"], rows)
    console.say(f"Training uses the refined anchors. They are plotted in {project.anchors_plot}.")
