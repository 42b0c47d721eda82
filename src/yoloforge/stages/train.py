"""The dataset, anchors and winning settings -> the best EMA weights."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict

from yoloforge.config.named_starts import NAMED_STARTS
from yoloforge.config.schema import Params
from yoloforge.evaluation.collapse import collapse
from yoloforge.integrations.mlflow.tracking import (
    Run,
    RunDescription,
    describe_settings,
    log_search,
    tracked,
)
from yoloforge.models.weights import save_network
from yoloforge.project.jobs import JobFactory, with_classifier_backbone
from yoloforge.project.paths import Project
from yoloforge.project.search_summary import read_search_summary
from yoloforge.stages.trainers import train_one
from yoloforge.training.checkpoint import Checkpoint, Epoch
from yoloforge.training.job import Job
from yoloforge.training.loop import Progress
from yoloforge.training.preview import first_batch_picture
from yoloforge.utils import console
from yoloforge.utils.files import atomic_write, digest, read_json, write_csv, write_json

_MANY_UNMATCHED = 0.02


def run(project: Project, *, in_process: bool = False) -> None:
    params = project.chosen_params()
    job = JobFactory(project).job(params)
    if params.pretrain.epochs:
        job = with_classifier_backbone(job, project.classifier_backbone)
    is_cached = job.is_finished()
    if is_cached:
        console.say("This model was trained before, and is taken from the cache.")
    else:
        _announce(job, "in this process" if in_process else "with Ray Train")

    with atomic_write(project.batch_picture) as draft:
        first_batch_picture(job).save(draft, quality=90)
    write_json(project.run, _describe_run(project, job, params))
    with tracked(project) as run:
        _log_earlier_stages(project, run)
        if start := NAMED_STARTS.get(params.model.weights or ""):
            run.set_tag("weights_licence", start.release.licence)
        if not is_cached:
            with closing(train_one(job, params.cluster, in_process=in_process)) as steps:
                _follow(steps, job, run)
        checkpoint = job.checkpoints.latest()
        save_network(job.best_network(), project.weights)
        _write_curves(project, checkpoint.history)
        run.log_curves(list(map(asdict, checkpoint.history)))  # with any epoch that a kill lost
        run.log_files(project.params_file, project.anchors, project.anchors_plot)
        run.log_files(project.search_table, project.training_table, project.batch_picture)
        if warning := collapse([epoch.val_ap for epoch in checkpoint.history]):
            console.warn(warning)
            run.set_tag("collapsed", warning)
    job.checkpoints.keep_only_result()
    _show_mishaps(checkpoint, job)
    console.say(f"Kept {_scores(checkpoint.best)} in {project.weights}.")


def _announce(job: Job, where: str) -> None:
    model = f"{job.spec.name} ({job.spec.shape})"
    console.say(f"Training {model} for {job.sampler.steps:,} steps {where}.")
    if job.start:
        console.say(job.initial_network()[1].summary)
    if job.params.freeze:
        console.say(f"Frozen: {', '.join(job.params.freeze)}.")
    if warning := job.shortfall:
        console.warn(warning)


def _describe_run(project: Project, job: Job, params: Params) -> RunDescription:
    """Name the MLflow run by its inputs, for this stage and the later ones."""
    settings = describe_settings(params)
    trials = None
    if project.search_summary.exists():
        search = read_search_summary(project.search_summary)
        settings |= {k: v for k, v in search["inputs"].items() if k.startswith("search.")}
        trials = search["trials"]
    return RunDescription(
        key=digest(job.key, job.dataset_hash, settings, trials),
        dataset_hash=job.dataset_hash,
        params=settings,
    )


def _log_earlier_stages(project: Project, run: Run) -> None:
    if project.search_summary.exists():
        log_search(run, read_search_summary(project.search_summary))
        run.log_files(project.front_plot, project.settings_plot)
    phases = read_json(project.classifier_phases)
    run.log_results({f"pretrain/accuracy_at_{p['resolution']}": p["accuracy"] for p in phases})


def _follow(steps: Iterator[Progress], job: Job, run: Run) -> None:
    """Show and record a training as it goes."""
    progress = None
    scores = ""
    went_without: list[str] = []
    with console.ProgressBar("Training step", job.sampler.steps) as bar:
        bar.show(0, "starting")
        for progress in steps:
            for warning in sorted({*progress.went_without} - {*went_without}):
                went_without.append(warning)
                console.warn(warning)
                run.set_tag("went_without", "; ".join(went_without))
            if epoch := progress.epoch:
                run.log_curves([asdict(epoch)])
                scores = scores if epoch.val_ap is None else f", {_scores(epoch)}"
            bar.show(progress.steps_done, f"loss {console.cell(progress.loss)}{scores}")
    if progress:
        speed = (progress.steps_done - progress.resumed_at) * job.params.batch / progress.elapsed_s
        waiting = progress.waited_s / progress.elapsed_s
        run.log_results({"speed/images_per_second": speed, "speed/waiting_share": waiting})
        console.say(
            f"Ran at {speed:,.0f} images a second, and waited for data {waiting:.1%} of the time."
        )


def _write_curves(project: Project, history: list[Epoch]) -> None:
    """Write all epochs, and the scored ones apart, since DVC would plot a missing score as 0."""
    write_csv(project.training_table, list(map(asdict, history)))
    scored = [epoch for epoch in history if epoch.val_ap is not None] or history[-1:]
    rows = [{"epoch": e.epoch, "val_ap": e.val_ap, "val_ap50": e.val_ap50} for e in scored]
    write_csv(project.validation_table, rows)


def _show_mishaps(checkpoint: Checkpoint, job: Job) -> None:
    history = checkpoint.history
    if len(history) < job.params.epochs:
        console.say(
            f"Stopped after epoch {len(history)}, as val AP had not risen for train.patience."
        )
    if overflow := sum(epoch.overflow_boxes for epoch in history):
        console.say(f"Boxes ignored for want of room: {overflow:,} (see train.augment.max_boxes).")
    if skipped := sum(epoch.skipped_steps for epoch in history):
        console.warn(f"{skipped:,} steps had no finite gradient and were undone; lower train.lr")
    unmatched = history[-1].unmatched_share or 0
    if unmatched > _MANY_UNMATCHED:
        console.warn(
            f"in the last epoch {unmatched:.0%} of the boxes were assigned no prediction, and were "
            "not learnt; raise model.resolution, or try another train.loss.assigner"
        )


def _scores(epoch: Epoch) -> str:
    ap = console.cell(epoch.val_ap)
    return f"epoch {epoch.epoch} (val AP {ap}, AP50 {console.cell(epoch.val_ap50)})"
