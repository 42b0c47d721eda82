"""Where the stages train: on Ray, or for `yoloforge.train` in the calling process.

Ray is imported only where it is used, since the library does without it.
"""

from collections.abc import Generator, Sequence

from yoloforge.config.schema import ClusterParams, Params
from yoloforge.training import loop
from yoloforge.training.devices import announced_gpus, best_device
from yoloforge.training.job import Job
from yoloforge.utils import console


def train_one(
    job: Job, cluster: ClusterParams, *, in_process: bool
) -> Generator[loop.Progress, None, None]:
    """Train a job from its last checkpoint to its end, on Ray Train unless `in_process`."""
    if in_process:
        announced_gpus()
        _tell_of_resuming(job.checkpoints.saved_steps())
        yield from loop.train(job, best_device())
        return
    from yoloforge.integrations.ray.executors import executor_for
    from yoloforge.integrations.ray.workers import train_on_workers

    with executor_for(cluster) as executor:
        _tell_of_resuming(executor.collect(job).steps)
        yield from train_on_workers(job, executor)


def train_side_by_side(jobs: Sequence[Job], params: Params, *, in_process: bool) -> dict[str, str]:
    """Train each job to its end, on Ray Tune unless `in_process`. Return why any failed, by key."""
    jobs = [job for job in jobs if not job.is_finished()]
    if in_process or not jobs:
        for number, job in enumerate(jobs, 1):
            with console.ProgressBar(f"Model {number} of {len(jobs)}", job.sampler.steps) as bar:
                for progress in loop.train(job, best_device()):
                    bar.show(progress.steps_done, f"loss {console.cell(progress.loss)}")
        return {}
    from yoloforge.integrations.ray.executors import executor_for
    from yoloforge.integrations.ray.trials import run_round

    with executor_for(params.cluster) as executor:
        return run_round(executor, jobs, per_gpu=params.search.trials_per_gpu)


def _tell_of_resuming(steps: int) -> None:
    if steps:
        console.say(f"Resuming after step {steps:,}.")
