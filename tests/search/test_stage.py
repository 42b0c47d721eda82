"""The search as `dvc repro` runs it, with a latency budget. The tests follow on from each other."""

import csv
import shutil
import subprocess
import time
from contextlib import suppress

import psutil
import pytest
from support import ENVIRONMENT, easy_dataset, load, repro, run, small_spec, yoloforge

from yoloforge.config.loading import load_params
from yoloforge.models.network import Network
from yoloforge.project.scaffold import params_with
from yoloforge.training.checkpoint import CheckpointStore

SETTINGS = (
    "model={name: yolov7-tiny, depth: 0.5, width: 0.0625, resolution: 64}",
    "search={trials: 6, epochs: 4, depth: [0.5, 1], width: [0.0625, 0.25], resolution: [64, 128]}",
    "search={max_gflops: 0.008, max_latency_ms: 0.001, others: {train.lr: [0.01, 0.016]}}",
    "train={epochs: 2, batch: 8, workers: 1}",
)


def change(project, settings):
    file = project / "params.yaml"
    file.write_text(params_with(settings, file)[0])


def checkpoints(project):
    files = (project / ".yoloforge/cache/checkpoints").glob("*/[!.]*.safetensors")
    return sorted({file.parent for file in files})


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    """A project in which nothing fitted, with what it said and the latencies that it measured."""
    folder = tmp_path_factory.mktemp("search")
    data = easy_dataset(folder / "data", {"train": 16, "val": 6, "test": 2})
    project = folder / "p"
    yoloforge("init", project, "--data", data, *(f"--set={s}" for s in SETTINGS))
    said = run("dvc", "repro", "search", cwd=project, ok=False).stderr
    (latencies,) = load(project / "latencies.json")["ms"].values()
    assert not checkpoints(project)
    return project, said, sorted(latencies.values())


@pytest.fixture(scope="module")
def searched(timed):
    """Killed once two trials are through the first round, and then given one trial more."""
    project, _, latencies = timed
    change(project, {"search.max_latency_ms": latencies[2], "search.trials": 5})
    command = ["dvc", "repro", "search"]
    driver = subprocess.Popen(command, cwd=project, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
    while len(checkpoints(project)) < 2:
        assert driver.poll() is None
        time.sleep(0.05)
    processes = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, 10)
    kept = checkpoints(project)
    change(project, {"search.trials": 6})
    assert repro(project, "search") >= {"search"}
    return project, kept


def test_if_nothing_fits_the_quickest_shape_is_priced(timed):
    _, said, latencies = timed
    assert len(latencies) == 4 and 0 < latencies[0] < latencies[-1]
    assert "no shape fits search.max_latency_ms" in said and f"takes {latencies[0]:g} ms" in said
    assert "Traceback" not in said


def test_six_trials_fit_the_budget_and_some_stop_early(timed, searched):
    rows = list(csv.DictReader((searched[0] / "reports/search.csv").read_text().splitlines()))
    assert sorted(float(row["latency_ms"]) for row in rows) == sorted(2 * timed[2][:3])
    fates = sorted((row["status"], row["epochs"]) for row in rows)
    assert fates == [("finished", "4")] * 3 + [("stopped", "2")] * 2 + [("winner", "4")]
    (winner,) = (row for row in rows if row["status"] == "winner")
    best = load(searched[0] / "build/search/best.json")
    assert {key: str(value) for key, value in best.items()} == winner


def test_each_checkpoint_holds_its_own_trials_network(searched):
    def size(tensors):
        return sum(tensor.numel() for tensor in tensors.values())

    trials = load(searched[0] / "build/search/summary.json")["trials"]
    project = searched[0]
    wanted = [
        (
            size(Network(small_spec(depth=t["depth"], width=t["width"])).state_dict()),
            t["history"][0]["box_loss"],
        )
        for t in trials
    ]
    found = [CheckpointStore(path).latest() for path in checkpoints(project)]
    assert sorted((size(c.best_weights), c.history[0].box_loss) for c in found) == sorted(wanted)
    assert len(set(wanted)) == 6 and len({size for size, _ in wanted}) > 1


def test_a_killed_and_widened_search_repeats_nothing_and_ends_as_an_undisturbed_one(searched):
    project, kept = searched
    for path in kept:
        epochs = path.with_suffix(".seconds").read_text().split()[::2]
        assert len(set(epochs)) == len(epochs) > 0
    before = {path: path.read_bytes() for path in (project / "build/search").iterdir()}
    shutil.rmtree(project / ".yoloforge")
    repro(project, "--force", "--single-item", "search")
    assert {path: path.read_bytes() for path in before} == before


def test_any_trial_can_be_adopted_and_a_label_fix_then_searches_no_more(searched):
    project = searched[0]
    assert "no trial 9" in yoloforge("adopt", "9", cwd=project, ok=False).stderr
    change(project, {"train.lr": 0.01})
    assert "train.lr changed after" in yoloforge("adopt", cwd=project, ok=False).stderr
    change(project, {"train.lr": 0.016})
    trials = load(project / "build/search/summary.json")["trials"]
    stopped = next(trial for trial in trials if trial["status"] == "stopped")
    assert "was stopped" in yoloforge("adopt", stopped["trial"], cwd=project).stderr
    params = load_params(project / "params.yaml")
    names = ("depth", "width", "resolution")
    assert [getattr(params.model, name) for name in names] == [stopped[name] for name in names]
    assert "# or gpu" in (project / "params.yaml").read_text()

    (project.parent / "data/labels/train/train0.txt").write_text("")
    assert "Search is off" in run("dvc", "repro", "search", cwd=project).stdout
    assert load(project / "build/search/summary.json")["trials"] == trials
    assert "Wrote trial" in yoloforge("adopt", cwd=project).stdout
