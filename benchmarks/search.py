"""What the search finds, and what it costs. docs/search.md has the figures.

Projects are kept in the work folder, so that an interrupted benchmark goes on where it was.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from typing import Any

import joblib
from contenders import run_logged

from yoloforge.config.loading import with_settings
from yoloforge.config.search_space import draws, settings_of
from yoloforge.integrations.ray.executors import executor_for
from yoloforge.integrations.ray.trials import run_round
from yoloforge.models.spec import read_spec
from yoloforge.project.jobs import JobFactory
from yoloforge.project.paths import Project
from yoloforge.search.candidates import counted_costs
from yoloforge.training.cpu_time import seconds_spent
from yoloforge.utils import console
from yoloforge.utils.files import read_json
from yoloforge.utils.processes import run_program

FROM_SCRATCH = {"model.name": "yolov7-tiny", "model.depth": 1, "train.batch": 8}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the projects")
    parser.add_argument("measure", choices=["grid", "budget", "overhead"])
    parser.add_argument("dataset", type=Path, nargs="?", help="for grid and budget")
    parser.add_argument("--epochs", type=int, default=32, help="of a full training")
    arguments = parser.parse_args()
    work = arguments.work.resolve() / arguments.measure
    if arguments.measure == "overhead":
        overhead(work)
    else:
        measure = against_grid if arguments.measure == "grid" else at_one_budget
        measure(work / arguments.dataset.name, arguments.dataset.resolve(), arguments.epochs)


def against_grid(work: Path, dataset: Path, epochs: int) -> None:
    """Run three searches, and judge each by a full training of every shape with a fourth seed."""
    settings = FROM_SCRATCH | {
        "model.width": 0.25,
        "model.resolution": 192,
        "train.epochs": epochs,
        "search.trials": 18,
        "search.depth": [0.5, 1],
        "search.width": [0.125, 0.25, 0.375],
        "search.resolution": [128, 192, 256],
    }
    grid = project_at(work / "grid", dataset, settings | {"seed": 3}, "anchors")
    trained = train_in_full(grid, 18)
    ap_of = {tuple(draw.values()): ap for draw, ap in trained}
    console.table(["depth, width, px", "val AP"], sorted(ap_of.items(), key=lambda row: -row[1]))
    rows = []
    for seed in range(3):
        search = project_at(work / f"seed{seed}", dataset, settings | {"seed": seed}, "search")
        winner = tuple(settings_of(read_json(search / "build/search/best.json")).values())
        share = busy_seconds(search) / busy_seconds(grid)
        rows.append((seed, winner, ap_of[winner], max(ap_of.values()) - ap_of[winner], share))
    console.table(["seed", "winner", "its AP in the grid", "short of the best", "time"], rows)
    console.say(f"Time is a share of the grid's {busy_seconds(grid):.0f} processor seconds.")


def at_one_budget(work: Path, dataset: Path, epochs: int) -> None:
    """Compare yolov7-tiny, narrowed at its stock resolution, with a search within its GFLOPs."""
    settings = FROM_SCRATCH | {
        "model.width": 0.125,
        "model.resolution": 640,
        "train.epochs": epochs,
    }
    narrowed = project_at(work / "narrowed", dataset, settings, "evaluate")
    settings |= {
        "search.trials": 8,
        "search.max_gflops": gflops(narrowed),
        "search.depth": [0.5, 1],
        "search.width": [0.1875, 0.25, 0.375, 0.5],
        "search.resolution": [192, 256, 320, 384, 448],
    }
    searched = project_at(work / "searched", dataset, settings, "evaluate")
    rows = []
    for project in (narrowed, searched):
        best = read_json(project / "build/search/best.json")
        scores = read_json(project / "reports/metrics.json")
        shape = tuple(settings_of(best).values())
        aps = scores["val"]["ap"], scores["test"]["ap"]
        rows.append((project.name, shape, gflops(project), *aps))
    console.table([dataset.name, "depth, width, px", "GFLOPs", "val AP", "test AP"], rows)


def gflops(project: Path) -> float:
    """Return the GFLOPs of a project's exported model, counted as the search counts them."""
    return counted_costs(read_spec(project / "build/export/model.safetensors"))["gflops"]


def overhead(work: Path) -> None:
    """Measure the demo search's overhead from the start of its process, idle cores included."""
    demo = project_at(work / str(time.time_ns()), None, {}, "anchors")
    cores = joblib.cpu_count()
    began = time.monotonic()
    subprocess.run([sys.executable, "pipeline/search.py"], cwd=demo, check=True)
    seconds = time.monotonic() - began
    outside = 1 - busy_seconds(demo) / cores / seconds
    console.say(f"{outside:.1%} of {seconds:.0f} s on {cores} cores was not steps or validation.")


def project_at(folder: Path, dataset: Path | None, settings: dict[str, Any], stage: str) -> Path:
    """Make a project with `init`, unless it exists, and run it as far as `stage`."""
    console.say(f"Running {folder} as far as {stage}.")
    folder.mkdir(parents=True, exist_ok=True)
    log = folder.with_suffix(".log")
    if not (folder / "params.yaml").exists():
        options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        options += ["--data", str(dataset)] if dataset else []
        run_logged(["yoloforge", "init", folder, *options], folder, log)
    run_logged(["dvc", "repro", stage], folder, log)
    return folder


def train_in_full(folder: Path, count: int) -> list[tuple[dict[str, Any], float]]:
    """Train the first draws of a project's search in full, and return each with its val AP."""
    with contextlib.chdir(folder):
        project = Project()
        params = project.params
        factory = JobFactory(project)
        alone = {"train.workers": 1, "train.val_every": params.train.epochs}
        drawn = list(islice(draws(params), count))
        jobs = [factory.job(with_settings(params, draw | alone, "a draw")) for draw in drawn]
    with executor_for(params.cluster) as executor:
        failures = run_round(
            executor, sorted(jobs, key=lambda job: -job.spec.width * job.spec.resolution)
        )
    return [
        (draw, 0 if job.key in failures else job.checkpoints.latest().best.val_ap)
        for draw, job in zip(drawn, jobs, strict=True)
    ]


def busy_seconds(project: Path) -> float:
    """Return the processor time of a project's trials' steps and validation."""
    logs = (project / ".yoloforge/cache/checkpoints").glob("*.seconds")
    return sum(map(seconds_spent, logs))


if __name__ == "__main__":
    run_program(main)
