"""Short trainings of several shapes -> the shape that `train` trains."""

from dataclasses import asdict, replace

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.errors import ParamsError
from yoloforge.files import write_csv, write_json
from yoloforge.models.cost import cost_of
from yoloforge.project import Project
from yoloforge.training.job_maker import JobMaker
from yoloforge.training.search import Trial, halve, propose


def run(project: Project) -> None:
    params, baseline = project.params, project.params.model.shape
    # Trials come before classifier pretraining, so only a pretrained model has layers to freeze.
    frozen = params.train.freeze if params.model.brings_weights else ()
    short = replace(
        params.train, epochs=params.search.epochs, workers=1, val_every=1, freeze=frozen
    )
    job_for = replace(JobMaker.of(project, "search"), params=replace(params, train=short)).job

    if params.search.trials == 0:
        job = job_for(baseline)
        winner = Trial(0, baseline, job, cost_of(job.card))
        _write(project, [winner], winner)
        console.say(f"Search is off (search.trials is 0), so the model keeps {baseline}.")
        return

    if not Split(project.dataset, "val").has_objects:
        raise ParamsError("search needs boxes in the val split; add some, or set search.trials: 0")
    trials = propose(baseline, params.search, params.seed, job_for)
    console.say(f"Searching {len(trials)} shapes with Ray Tune.")
    winner = _search(trials, params.search.epochs)
    _write(project, trials, winner)

    rows = [(str(t.shape), t.cost.gflops, len(t.history), t.ap) for t in trials]
    console.table(["shape", "GFLOPs", "epochs", "val AP"], rows)
    if winner.shape == baseline:
        console.say(f"The winner is the shape in params.yaml: {baseline}.")
    else:
        why = "" if trials[0].shape == baseline else ", which is over search.max_gflops"
        console.say(f"The winner is {winner.shape}, in place of {baseline}{why}.")


def _search(trials: list[Trial], epochs: int) -> Trial:
    # Imported here, so that a project without search does not wait for Ray to load.
    from yoloforge.cluster.runtime import local_ray
    from yoloforge.cluster.trials import run_round

    with local_ray():
        return halve(trials, epochs, run_round)


def _write(project: Project, trials: list[Trial], winner: Trial) -> None:
    rows = [trial.row(winner) for trial in trials]
    histories = [[asdict(epoch) for epoch in trial.history] for trial in trials]
    write_csv(project.search_table, rows)
    write_json(project.best_trial, winner.row(winner))
    write_json(project.trials, [r | {"history": h} for r, h in zip(rows, histories, strict=True)])
