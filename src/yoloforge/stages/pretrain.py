"""A folder per class, or crops of the training boxes -> a backbone for the search's winner."""

from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.files import read_json, write_bytes, write_json


def run(project: Project) -> None:
    if not project.params.pretrain.epochs:
        write_json(project.classifier_phases, [])
        console.say("Classifier pretraining is off (pretrain.epochs is 0).")
        return

    # Imported here, so that a stage that is off loads no PyTorch.
    from yoloforge.project.jobs import classifier_job
    from yoloforge.project.starting_weights import StartingWeightsCache

    params = project.chosen_params()
    job = classifier_job(project, params, StartingWeightsCache(project).of(params.model))
    if job.backbone_path.exists():
        console.say("This backbone was trained before, and is taken from the cache.")
    job.complete()
    write_bytes(project.classifier_backbone, job.backbone_path.read_bytes())
    phases = read_json(job.phases_path)
    write_json(project.classifier_phases, phases)
    rows = [(f"{phase['resolution']} px", phase["epochs"], phase["accuracy"]) for phase in phases]
    console.table(["classifier", "epochs", "held-out accuracy"], rows)
