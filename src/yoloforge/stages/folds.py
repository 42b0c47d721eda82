"""Train, in `inspect.folds` parts -> each part's detections by a model that never saw it."""

from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.files import write_json


def run(project: Project, *, in_process: bool = False) -> None:
    count = project.params.inspect.folds
    if not count:
        write_json(project.fold_predictions, None)
        console.say("Training labels are not checked (inspect.folds is 0).")
        return
    # Imported here, so that a stage that is off loads no PyTorch.
    from yoloforge.project.jobs import JobFactory
    from yoloforge.stages.trainers import train_side_by_side
    from yoloforge.training import folds

    # Without classifier pretraining, which would see every box.
    params = project.chosen_params().without_pretraining().as_trial()
    jobs = folds.jobs(JobFactory(project).job(params), count)
    console.say(f"Training {count} models, each without one part of train.")
    failures = train_side_by_side(jobs, params, in_process=in_process)
    write_json(project.fold_predictions, folds.detections(jobs, failures), indent=None)
    for job in jobs:
        job.checkpoints.keep_only_result()
