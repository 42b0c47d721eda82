"""Train, in `inspect.folds` parts -> each part's detections by a model that never saw it."""

from yoloforge import console
from yoloforge.files import file_digest, write_json
from yoloforge.project import Project


def run(project: Project) -> None:
    if not (count := project.params.inspect.folds):
        write_json(project.fold_predictions, None)
        console.say("Training labels are not checked (inspect.folds is 0).")
        return
    # Imported here, so that a project without folds does not wait for PyTorch and Ray.
    from yoloforge.cluster.places import place_for
    from yoloforge.cluster.trials import run_round
    from yoloforge.training import folds
    from yoloforge.training.job_maker import JobMaker

    params = project.chosen_params()
    jobs = folds.jobs(JobMaker(project, file_digest(project.fingerprint("trial"))), params, count)
    console.say(f"Training {count} models side by side, each without one part of train.")
    with place_for(params.cluster) as place:
        failures = run_round(place, jobs, per_gpu=params.search.trials_per_gpu)
    write_json(project.fold_predictions, folds.detections(jobs, failures), indent=None)
    for job in jobs:
        job.checkpoints.keep_only_result()
