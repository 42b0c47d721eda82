"""The dataset, anchors and winning settings -> the best EMA weights."""

from dataclasses import asdict

from yoloforge.config.schema import ClusterParams, Params
from yoloforge.evaluation.collapse import collapse
from yoloforge.integrations.mlflow.tracking import Run, describe_settings, log_search, tracked
from yoloforge.integrations.ray.executors import executor_for
from yoloforge.integrations.ray.workers import train_on_workers
from yoloforge.models.weights import save_network
from yoloforge.project.jobs import JobFactory, with_classifier_backbone
from yoloforge.project.paths import Project
from yoloforge.training.checkpoint import Checkpoint, Epoch
from yoloforge.training.job import Job
from yoloforge.training.preview import first_batch_picture
from yoloforge.utils import console
from yoloforge.utils.files import (
    atomic_write,
    digest,
    file_digest,
    read_json,
    write_csv,
    write_json,
)

_MANY_UNMATCHED = 0.02


def run(project: Project) -> None:
    params = project.chosen_params()
    job = JobFactory(project, file_digest(project.fingerprint("train"))).job(params)
    if params.pretrain.epochs:
        job = with_classifier_backbone(job, project.classifier_backbone)
    model = f"{job.spec.name} ({job.spec.shape})"
    console.say(f"Training {model} for {job.sampler.steps:,} steps with Ray Train.")
    if job.start:
        console.say(job.initial_network()[1].summary)
    if job.params.freeze:
        console.say(f"Frozen: {', '.join(job.params.freeze)}.")
    if warning := job.shortfall:
        console.warn(warning)

    with atomic_write(project.batch_picture) as draft:
        first_batch_picture(job).save(draft, quality=90)
    _describe_run(project, job, params)
    with tracked(project) as run:
        _log_earlier_stages(project, run)
        checkpoint = _train(job, params.cluster, run)
        save_network(job.best_network(), project.weights)
        _write_curves(project, checkpoint.history)
        run.log_files(project.params_file, project.anchors, project.anchors_plot)
        run.log_files(project.search_table, project.training_table, project.batch_picture)
        if warning := collapse([epoch.val_ap for epoch in checkpoint.history]):
            console.warn(warning)
            run.set_tag("collapsed", warning)
    job.checkpoints.keep_only_result()

    if (epochs := len(checkpoint.history)) < job.params.epochs:
        console.say(f"Stopped after epoch {epochs}, as val AP had not risen for train.patience.")
    if overflow := sum(epoch.overflow_boxes for epoch in checkpoint.history):
        console.say(f"Boxes ignored for want of room: {overflow:,} (see train.augment.max_boxes).")
    if skipped := sum(epoch.skipped_steps for epoch in checkpoint.history):
        console.warn(f"{skipped:,} steps had no finite gradient and were undone; lower train.lr")
    if (share := checkpoint.history[-1].unmatched_share or 0) > _MANY_UNMATCHED:
        console.warn(
            f"in the last epoch {share:.0%} of the boxes got no slot, and were not learnt; "
            "raise model.resolution, or try another train.loss.assigner"
        )
    console.say(f"Kept {_scores(checkpoint.best)} in {project.weights}.")


def _describe_run(project: Project, job: Job, params: Params) -> None:
    """Names the MLflow run by its inputs, for this stage and the later ones."""
    search = read_json(project.search_summary) if project.search_summary.exists() else {}
    searched = {k: v for k, v in search.get("inputs", {}).items() if k.startswith("search.")}
    settings = describe_settings(params) | searched
    description = {
        "key": digest(job.key, settings, search),
        "dataset_hash": job.dataset_hash,
        "params": settings,
    }
    write_json(project.run, description)


def _log_earlier_stages(project: Project, run: Run) -> None:
    if project.search_summary.exists():
        log_search(run, read_json(project.search_summary))
        run.log_files(project.front_plot, project.settings_plot)
    phases = read_json(project.classifier_phases)
    run.log_results({f"pretrain/accuracy_at_{p['resolution']}": p["accuracy"] for p in phases})


def _train(job: Job, cluster: ClusterParams, run: Run) -> Checkpoint:
    checkpoint, note, progress = job.checkpoints.latest(), "", None
    went_without: list[str] = []
    if checkpoint.has_reached(job.params.epochs, job.params):
        console.say("This model was trained before, and is taken from the cache.")
    else:
        with console.ProgressBar("Training step", job.sampler.steps) as bar:
            bar.show(checkpoint.steps, "starting Ray")
            with executor_for(cluster) as executor:
                if (checkpoint := executor.collect(job)).steps:
                    console.say(f"Resuming after step {checkpoint.steps:,}.")
                for progress in train_on_workers(job, executor):
                    for warning in sorted({*progress.went_without} - {*went_without}):
                        went_without.append(warning)
                        console.warn(warning)
                        run.set_tag("went_without", "; ".join(went_without))
                    if epoch := progress.epoch:
                        run.log_curves([asdict(epoch)])
                        note = note if epoch.val_ap is None else _scores(epoch)
                    bar.show(progress.steps_done, note)
    if progress:
        speed = (progress.steps_done - progress.resumed_at) * job.params.batch / progress.elapsed_s
        waiting = progress.waited_s / progress.elapsed_s
        run.log_results({"speed/images_per_second": speed, "speed/waiting_share": waiting})
        console.say(
            f"Ran at {speed:,.0f} images a second, and waited for data {waiting:.1%} of the time."
        )
    checkpoint = job.checkpoints.latest()
    run.log_curves([asdict(epoch) for epoch in checkpoint.history])  # with any that a death lost
    return checkpoint


def _write_curves(project: Project, history: list[Epoch]) -> None:
    """The scores stand apart too, since DVC would plot an epoch that has none as 0."""
    write_csv(project.training_table, [asdict(epoch) for epoch in history])
    scored = [epoch for epoch in history if epoch.val_ap is not None] or history[-1:]
    rows = [{"epoch": e.epoch, "val_ap": e.val_ap, "val_ap50": e.val_ap50} for e in scored]
    write_csv(project.validation_table, rows)


def _scores(epoch: Epoch) -> str:
    ap, ap50 = console.cell(epoch.val_ap), console.cell(epoch.val_ap50)
    return f"epoch {epoch.epoch} (val AP {ap}, AP50 {ap50})"
