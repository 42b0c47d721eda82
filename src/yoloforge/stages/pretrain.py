"""A folder per class, or crops of the training boxes -> a backbone for the winning shape."""

from dataclasses import asdict

from yoloforge import console
from yoloforge.files import write_json
from yoloforge.project import Project


def run(project: Project) -> None:
    if not project.params.pretrain.epochs:
        write_json(project.pretrain_phases, [])
        console.say("Classifier pretraining is off (pretrain.epochs is 0).")
        return

    # Imported here, so that a project without pretraining does not wait for PyTorch to load.
    from yoloforge.stages.jobs import JobMaker, winning_shape
    from yoloforge.training.pretraining import pretrain

    job = JobMaker.of(project, "pretrain").job(winning_shape(project))
    weights, phases = pretrain(job, project.params.pretrain)
    weights.save(project.pretrained_weights)
    write_json(project.pretrain_phases, [asdict(phase) for phase in phases])
    rows = [(f"{phase.resolution} px", phase.epochs, phase.accuracy) for phase in phases]
    console.table(["classifier", "epochs", "held-out accuracy"], rows)
