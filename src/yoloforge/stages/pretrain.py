"""A folder per class, or crops of the training boxes -> a backbone for the search's winner."""

from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.files import file_digest, read_json, write_bytes, write_json


def run(project: Project) -> None:
    if not project.params.pretrain.epochs:
        write_json(project.classifier_phases, [])
        console.say("Classifier pretraining is off (pretrain.epochs is 0).")
        return

    # Imported here, so that a project without pretraining does not wait for PyTorch to load.
    from yoloforge.project.jobs import classifier_job
    from yoloforge.project.starting_weights import StartingWeightsCache

    params, code = project.chosen_params(), file_digest(project.fingerprint("pretrain"))
    job = classifier_job(project, params, StartingWeightsCache(project).of(params.model), code)
    if job.backbone_path.exists():
        console.say("This backbone was trained before, and is taken from the cache.")
    job.complete()
    write_bytes(project.classifier_backbone, job.backbone_path.read_bytes())
    write_json(project.classifier_phases, phases := read_json(job.phases_path))
    rows = [(f"{phase['resolution']} px", phase["epochs"], phase["accuracy"]) for phase in phases]
    console.table(["classifier", "epochs", "held-out accuracy"], rows)
