"""A folder per class, or crops of the training boxes -> a backbone for the winning shape."""

from yoloforge import console
from yoloforge.files import file_digest, read_json, write_bytes, write_json
from yoloforge.project import Project


def run(project: Project) -> None:
    params = project.params
    if not params.pretrain.epochs:
        write_json(project.classifier_phases, [])
        console.say("Classifier pretraining is off (pretrain.epochs is 0).")
        return

    # Imported here, so that a project without pretraining does not wait for PyTorch to load.
    from yoloforge.training.classifier import ClassifierJob
    from yoloforge.training.starting import Start

    job = ClassifierJob.of(
        project,
        params,
        project.winning_shape(),
        Start.at(project.start_weights) if params.model.backbone else None,
        code=file_digest(project.fingerprint("pretrain")),
    )
    if job.backbone_path.exists():
        console.say("This backbone was trained before, and is taken from the cache.")
    job.complete()
    write_bytes(project.classifier_backbone, job.backbone_path.read_bytes())
    write_json(project.classifier_phases, phases := read_json(job.phases_path))
    rows = [(f"{phase['resolution']} px", phase["epochs"], phase["accuracy"]) for phase in phases]
    console.table(["classifier", "epochs", "held-out accuracy"], rows)
