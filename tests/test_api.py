"""`yoloforge.train`, `evaluate` and `check`, as a notebook calls them."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import easy_dataset, load, run, runs_of, write
from support import yoloforge as command

import yoloforge
from yoloforge.config.loading import load_params
from yoloforge.errors import DatasetError, ModelError, ParamsError
from yoloforge.project.choices import suggest
from yoloforge.project.initialise import prepare_for_training
from yoloforge.project.paths import Project
from yoloforge.project.pipeline import stages_of
from yoloforge.training import loop

SETTINGS = {
    "model": {"backbone": None, "width": 0.125, "resolution": 64},
    "anchors.generations": 10,
    "train": {"epochs": 30, "batch": 8, "val_every": 10},
    "train.speed.mixed_precision": False,
}

NOTEBOOK = """
import gc, json, logging, os, random, signal, sys, types, warnings
from importlib import import_module

sys.modules |= dict.fromkeys(("ray", "dvc", "mlflow", "fiftyone"))  # so that importing one fails
import numpy, torch, yoloforge
from yoloforge import api

def state():
    return repr([
        os.getcwd(), sorted(os.environ.items()), warnings.filters, gc.get_threshold(),
        logging.root.handlers, logging.root.level, logging.root.manager.disable,
        signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.excepthook,
        torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(), random.getstate(), numpy.random.get_state(),
    ])

opened = {"": []}
def begin_stage(module):
    def run(*arguments, **options):
        opened[module] = []
        import_module(module).run(*arguments, **options)
        opened[f"after {module}"] = []
    return types.SimpleNamespace(run=run)
def hear(event, arguments):
    if event == "open" and not isinstance(arguments[0], int):
        [*opened.values()][-1].append(os.path.abspath(arguments[0]))
api.import_module = begin_stage
sys.addaudithook(hear)

torch.set_num_threads(1)
states = [state()]
result = yoloforge.train("photos", "runs/first", settings=json.loads(sys.argv[1]))
states.append(state())
yoloforge.check("photos")
states.append(state())
scores = yoloforge.evaluate(result.report.parents[1] / "build/export/model.safetensors", "photos")
states.append(state())
facts = {
    "states": states, "opened": opened, "metrics": result.metrics, "report": str(result.report),
    "labels": result.detector("photos/images/val/val0.png").labels,
}
json.dump(facts, open("facts.json", "w"))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The working directory of a script that trains, checks and evaluates."""
    home = tmp_path_factory.mktemp("home")
    easy_dataset(home / "photos", {"train": 24, "val": 6, "test": 6})
    done = run(sys.executable, "-c", NOTEBOOK, json.dumps(SETTINGS), cwd=home)
    write(home / "output.txt", done.stdout + done.stderr)
    return home


@pytest.fixture
def copy(home, tmp_path):
    return shutil.copytree(home / "runs/first", tmp_path / "copy")


def test_training_goes_from_a_folder_to_boxes_without_ray_dvc_mlflow_or_fiftyone(home):
    facts = load(home / "facts.json")
    assert facts["metrics"] == load(home / "runs/first/reports/metrics.json")
    assert facts["metrics"]["test"]["ap50"] > 0.3
    assert set(facts["labels"]) == {"red", "green"}
    assert Path(facts["report"]) == home / "runs/first/reports/report.html"
    assert "Warning" not in (home / "output.txt").read_text().replace("Warning: 90 steps", "")


def test_no_call_leaves_a_setting_of_the_process_changed(home):
    before, *after = load(home / "facts.json")["states"]
    assert after == [before] * 3


def test_each_stage_reads_only_its_declared_inputs_and_every_output_is_declared(home):
    project = Project(home / "runs/first")
    stages = stages_of(project).values()
    opened = load(home / "facts.json")["opened"]

    def outside(files, declared):
        made = (f for f in files if f.is_relative_to(project.build) or project.reports in f.parents)
        return {f for f in made if f.is_file() and not any(map(f.is_relative_to, declared))}

    assert not outside(project.root.rglob("*"), [path for stage in stages for path in stage.outs])
    only_recorded = [project.anchors_plot, project.search_table]
    for stage in stages:
        files = list(map(Path, opened[stage.module]))
        assert files
        assert not outside(files, [*stage.deps, *stage.outs, *only_recorded]), stage.name


def test_dvc_takes_the_finished_model_and_records_it_also_with_a_class_renamed(home, copy):
    def detections():
        return yoloforge.Detector.load(copy / "build/export/model.onnx")(photo, 0.001)

    photo = home / "photos/images/val/val0.png"
    before = detections()
    params = copy / "params.yaml"
    write(params, params.read_text().replace("classes: null  ", "classes: {red: zinnia}", 1))
    said = run("dvc", "repro", cwd=copy).stdout
    assert "taken from the cache" in said and "Training yolov7" not in said

    after = detections()
    assert (after.boxes == before.boxes).all() and (after.scores == before.scores).all()
    assert after.labels == [name.replace("red", "zinnia") for name in before.labels]
    runs = runs_of(copy)[1]
    ap = load(copy / "reports/metrics.json")["test"]["ap"]
    assert [(r.info.status, r.data.metrics["test/ap"]) for r in runs] == [("FINISHED", ap)] * 2
    assert f"as the run {runs[0].info.run_name}" in said


def test_an_interrupted_call_is_resumed_by_the_next(home, tmp_path, monkeypatch, capsys):
    def interrupted(job, device, train=loop.train):
        for progress in train(job, device):
            if progress.steps_done == 88:
                raise KeyboardInterrupt
            yield progress

    class Trained(Exception):  # noqa: N818
        pass

    def stop(_):
        raise Trained

    monkeypatch.setattr(loop, "_SAVING_SHARE", 1e9)
    monkeypatch.setattr("yoloforge.stages.export.run", stop)
    settings = SETTINGS | {"cluster.checkpoint_seconds": 0}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "train", interrupted)
        yoloforge.train(home / "photos", tmp_path, settings=settings)
    with torch.no_grad(), pytest.raises(Trained):
        yoloforge.train(home / "photos", tmp_path, settings=settings)
    assert "Resuming after step 88." in capsys.readouterr().out
    weights = "build/train/weights.safetensors"
    assert (tmp_path / weights).read_bytes() == (home / "runs/first" / weights).read_bytes()


def test_a_later_call_chooses_anew_but_never_over_a_users_edit(home, tmp_path):
    def prepared(settings, minutes=None):
        given = {"model.name": "yolov7-tiny", "model.resolution": 64} | settings
        prepare_for_training(tmp_path, home / "photos", given, minutes)
        return load_params(file)

    file = tmp_path / "params.yaml"
    assert prepared({"model.width": 0.125, "seed": 4}).train.workers == 1
    assert prepared({"model.width": 0.125}).seed == 0

    write(file, file.read_text().replace("seed: 0", "seed: 7  # mine"))
    params = prepared({"train.epochs": 3})
    assert (params.seed, params.model.width, params.train.epochs) == (7, 0.125, 3)
    with pytest.raises(ParamsError, match="minutes would choose"):
        prepared({}, minutes=2)
    assert "# mine" in file.read_text()


def test_minutes_are_fitted_again_only_for_a_setting_that_takes_time(home, tmp_path, monkeypatch):
    def epochs(settings):
        given = {"model.name": "yolov7-tiny", "model.resolution": 64} | settings
        return prepare_for_training(tmp_path, home / "photos", given, 1).params.train.epochs

    timings = iter([100, 101])
    monkeypatch.setattr(suggest, "epochs_within", lambda *_: next(timings))
    assert epochs({}) == epochs({"export.int8": True, "data.classes.red": "rose"}) == 100
    assert load_params(tmp_path / "params.yaml").export.int8
    assert epochs({"model.aux": True}) == 101


def test_evaluate_and_check_give_what_their_commands_give(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = home / "photos"
    model = home / "runs/first/build/export/model.onnx"
    result = yoloforge.evaluate(yoloforge.Detector.load(model), photos)
    assert result.report is None and not list(tmp_path.iterdir())
    command("evaluate", model, photos)
    assert result.metrics == load(tmp_path / "evaluation/metrics.json")

    checked = yoloforge.check(photos, settings={"data.classes": {"red": None}})
    assert (checked.format, checked.classes) == ("yolo", ["green"])
    assert checked.splits["train"] == {"images": 24, "boxes": 24}
    assert [finding.kind for finding in checked.findings] == ["changed_class"]


def test_mistakes_are_raised_and_leave_nothing(home, tmp_path, monkeypatch):
    with pytest.raises(DatasetError, match="no such folder"):
        yoloforge.check(tmp_path / "none")
    with pytest.raises(DatasetError, match="no such folder"):
        yoloforge.train(tmp_path / "none", tmp_path / "out")
    with pytest.raises(ParamsError, match=r"did you mean train\.epochs"):
        yoloforge.train(home / "photos", tmp_path / "out", settings={"epochs": 3})
    with pytest.raises(ModelError, match="no such file"):
        yoloforge.evaluate(tmp_path / "none.onnx", home / "photos")
    for out, options, words in (
        (home / "facts.json/out", {}, "is a file"),
        (tmp_path, {"minutes": "5"}, "minutes: is '5'"),
        (tmp_path, {"settings": ["train.epochs=3"]}, "should be a dictionary"),
    ):
        with pytest.raises(yoloforge.YoloforgeError, match=words):
            yoloforge.train(home / "photos", out, **options)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(yoloforge.YoloforgeError, match="needs git"):
        yoloforge.train(home / "photos", tmp_path)
    assert not list(tmp_path.iterdir())
