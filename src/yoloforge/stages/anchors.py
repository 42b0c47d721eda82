"""The `anchors` stage, which fits anchors to the training boxes and plots both."""

from yoloforge.config.catalogue import head_of
from yoloforge.data.shards import Split
from yoloforge.models.anchors import box_sizes, choose_anchors, has_trained_anchors
from yoloforge.models.spec import read_spec
from yoloforge.project.paths import Project
from yoloforge.report.plots import anchors_plot
from yoloforge.utils import console
from yoloforge.utils.files import write_bytes, write_json


def run(project: Project) -> None:
    params = project.params
    sizes_wh = box_sizes(Split(project.dataset, "train"))
    start = read_spec(project.start_weights) if params.model.brings_weights else None
    document = choose_anchors(sizes_wh, params, start)
    write_json(project.anchors, document)
    write_bytes(project.anchors_plot, anchors_plot(sizes_wh, document))
    plot = project.relative(project.anchors_plot)
    if not head_of(params.model).has_anchors:
        console.say(f"The head has no anchors. Box sizes are plotted in {plot}.")
        return
    sets = document["sets"].items()
    rows = [(name, rated["mean_iou"], rated["best_possible_recall"]) for name, rated in sets]
    console.table(["anchors", "mean IoU", "best possible recall"], rows)
    if has_trained_anchors(start):
        console.say("The stock anchors are those that came with model.weights.")
    console.say(f"Training uses the {document['method']} anchors. They are plotted in {plot}.")
