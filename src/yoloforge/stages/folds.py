"""Train, in `inspect.folds` parts -> each part's detections by a model that never saw it."""

from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.files import file_digest, write_json


def run(project: Project) -> None:
    if not (count := project.params.inspect.folds):
        write_json(project.fold_predictions, None)
        console.say("Training labels are not checked (inspect.folds is 0).")
        return
    # Imported here, so that a project without folds does not wait for PyTorch and Ray.
    from yoloforge.integrations.ray.executors import executor_for
    from yoloforge.integrations.ray.trials import run_round
    from yoloforge.project.jobs import JobFactory
    from yoloforge.training import folds

    params = project.chosen_params()
    jobs = folds.jobs(
        JobFactory(project, file_digest(project.fingerprint("trial"))).job(
            params.without_pretraining().as_trial()
        ),
        count,
    )
    console.say(f"Training {count} models side by side, each without one part of train.")
    with executor_for(params.cluster) as executor:
        failures = run_round(executor, jobs, per_gpu=params.search.trials_per_gpu)
    write_json(project.fold_predictions, folds.detections(jobs, failures), indent=None)
    for job in jobs:
        job.checkpoints.keep_only_result()
