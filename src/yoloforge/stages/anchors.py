"""The training boxes -> anchors."""

from yoloforge.data.shards import Split
from yoloforge.models.anchors import box_sizes, choose_anchors, has_trained_anchors
from yoloforge.models.weights import read_spec
from yoloforge.project.paths import Project
from yoloforge.report.plots import anchors_plot
from yoloforge.utils import console
from yoloforge.utils.files import write_bytes, write_json


def run(project: Project) -> None:
    params, sizes_wh = project.params, box_sizes(Split(project.dataset, "train"))
    start = read_spec(project.start_weights) if params.model.brings_weights else None
    document = choose_anchors(sizes_wh, params, start)
    write_json(project.anchors, document)
    write_bytes(project.anchors_plot, anchors_plot(sizes_wh.numpy(), document))
    if params.model.anchor_free:
        console.say(f"The head has no anchors. Box sizes are plotted in {project.anchors_plot}.")
        return
    sets = document["sets"].items()
    rows = [(name, rated["mean_iou"], rated["best_possible_recall"]) for name, rated in sets]
    console.table(["anchors", "mean IoU", "best possible recall"], rows)
    if has_trained_anchors(start):
        console.say("The stock anchors are those that came with model.weights.")
    used = f"Training uses the {document['method']} anchors."
    console.say(f"{used} They are plotted in {project.anchors_plot}.")
