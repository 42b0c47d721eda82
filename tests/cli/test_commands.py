import json
import re
import shutil
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from support import REPOSITORY, coco_document, easy_dataset, run, shared, write, yoloforge

from yoloforge.config.loading import load_params
from yoloforge.errors import YoloforgeError
from yoloforge.project.paths import Project
from yoloforge.project.scaffold import template_files
from yoloforge.stages import fingerprint


def json_of(*arguments):
    return json.loads(yoloforge(*arguments, "--json").stdout)


def failure(*arguments, cwd="."):
    return yoloforge(*arguments, cwd=cwd, ok=False).stderr


def test_a_mistake_is_one_line_on_stderr_with_no_traceback(tmp_path):
    done = run("yoloforge", "check", "nowhere", "--json", cwd=tmp_path, ok=False)
    assert done.stdout == "" and re.fullmatch(r"Error: nowhere: no such folder.*\n", done.stderr)


def test_score_gives_the_twelve_numbers():
    folder = shared("oracles/coco_scoring")
    scores = json_of("score", folder / "labels.json", folder / "detections.json")
    errors = scores.pop("errors")
    intervals = scores.pop("intervals")
    assert errors["missed"]["count"] == 97 and intervals["ap"][0] < 0.5 < intervals["ap"][1]
    assert scores == {
        "ap": 0.504581,
        "ap50": 0.696973,
        "ap75": 0.572982,
        "ap_small": 0.585626,
        "ap_medium": 0.519400,
        "ap_large": 0.501398,
        "ar1": 0.386813,
        "ar10": 0.593680,
        "ar100": 0.595353,
        "ar_small": 0.639811,
        "ar_medium": 0.566421,
        "ar_large": 0.564291,
    }


def test_score_says_what_does_not_fit(tmp_path):
    document = coco_document([(1, "a.jpg", (9, 9))], [(1, 1, (0, 0, 5, 5), 0)], {1: "cat"})
    labels = write(tmp_path / "labels.json", document)
    result = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5]}
    assert "0.score: Field required" in failure(
        "score", labels, write(tmp_path / "r.json", [result])
    )
    assert "id 2" in failure(
        "score", labels, write(tmp_path / "r.json", [result | {"score": 1, "image_id": 2}])
    )
    assert "not COCO labels" in failure("score", tmp_path / "r.json", labels)
    assert json_of("score", labels, write(tmp_path / "r.json", []))["ap"] == 0
    document["annotations"][0]["image_id"] = "1"
    assert "image_id '1'" in failure("score", write(labels, document), tmp_path / "r.json")


def test_summary_gives_a_models_size_and_cost():
    published = json_of("summary", "yolov7-tiny", "--classes", 80)
    assert published == {
        "parameters": 6_228_762,
        "deploy_parameters": 6_219_709,
        "gflops": pytest.approx(13.70, abs=0.005),
    }
    aux = json_of("summary", "yolov7-tiny", "--classes", 80, "--set", "model.aux=true")
    assert aux["parameters"] > published["parameters"] and aux["gflops"] == published["gflops"]
    w6 = json_of("summary", "yolov7-w6", "--classes", 80)
    v2 = json_of("summary", "yolov2", "--classes", 20)
    assert (w6["parameters"], round(w6["gflops"], 2)) == (82_312_436, 359.72)  # aux heads, 1280 px
    assert (v2["parameters"], round(v2["gflops"], 2)) == (50_655_389, 29.36)
    assert "did you mean model.width" in failure(
        "summary", "yolov7", "--classes", 1, "--set", "model.widht=1"
    )


def test_check_reports_a_dataset_and_writes_its_labels_as_coco(tmp_path):
    source = easy_dataset(tmp_path / "source", {"train": 3, "val": 2, "test": 1})
    write(source / "images/train/train0.png", "no image")
    report = json_of("check", source, "--coco", tmp_path / "coco")
    assert (report["format"], report["classes"]) == ("yolo", ["red", "green"])
    assert report["splits"]["train"] == {"images": 2, "boxes": 4}
    assert [(f["kind"], f["file"]) for f in report["findings"]] == [
        ("unreadable_image", "images/train/train0.png")
    ]
    assert COCO(tmp_path / "coco/test.json").imgs[1]["file_name"] == "images/test/test0.png"
    assert "train0.png: not an image" in yoloforge("check", source).stdout
    changed = json_of("check", source, "--set", "data.classes={red: no. 1, green: null}")
    assert changed["classes"] == ["no. 1"] and changed["splits"]["train"]["boxes"] == 2


def test_check_writes_nothing_into_the_dataset(tmp_path):
    source = easy_dataset(tmp_path / "source", {"train": 3, "val": 2, "test": 1})
    photos = (source / "images").rename(tmp_path / "photos")
    assert "into the dataset" in failure(
        "check", source, "--images", photos, "--coco", photos / "a"
    )
    (source / "images").symlink_to(photos)
    for given in (source, source / "classes.txt"):
        for out in (source, source / "mended", photos / "train"):
            assert "into the dataset" in failure("check", given, "--coco", out)
    assert not list(tmp_path.rglob("*.json"))


def test_check_replaces_its_own_labels_unless_they_were_edited(tmp_path):
    source = easy_dataset(tmp_path / "source", {"train": 3, "val": 2, "test": 1})
    command = ("check", source, "--coco", tmp_path / "out")
    file = tmp_path / "out/test.json"
    yoloforge(*command)
    yoloforge(*command, "--set", "data.classes={red: crimson}")
    for edited in (file.read_text().replace("crimson", "scarlet"), "mine"):
        write(file, edited)
        assert "not as yoloforge wrote it" in failure(*command)
        assert file.read_text() == edited and "crimson" in (tmp_path / "out/train.json").read_text()


def test_init_picks_settings_and_commits_them(tmp_path):
    easy_dataset(tmp_path / "project/my data", {"train": 8, "val": 2, "test": 2})
    no_identity = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
    options = (
        "--data",
        "project/my data",
        "--set",
        "train.workers=3",
        "--set",
        "train.accumulate=2",
        "--set",
        "search.depth=[1, 2]",
    )
    done = run("yoloforge", "init", "project", *options, cwd=tmp_path, env=no_identity)
    params = load_params(tmp_path / "project/params.yaml")
    assert params.model.backbone == "mobilenetv4_conv_small.e2400_r224_in1k"
    assert f"will download the pretrained backbone {params.model.backbone}" in done.stdout
    assert (params.data.source, params.search.trials, params.search.depth) == ("my data", 0, (1, 2))
    assert params.model.resolution <= 96 and params.train.batch == 24
    assert "# a dataset's folder" in (tmp_path / "project/params.yaml").read_text()
    assert run("git", "status", "--porcelain", cwd=tmp_path / "project").stdout == '?? "my data/"\n'
    assert not (tmp_path / "project/data").exists()
    assert "already has" in failure("init", "project", cwd=tmp_path)


def test_init_fills_the_minutes_and_keeps_left_from_right(tmp_path):
    data = easy_dataset(
        tmp_path / "data", {"train": 24, "val": 2, "test": 2}, ("Left eye", "right-eye")
    )
    options = "--data", data, "--minutes", 30, "--set", "model.backbone=null"
    output = yoloforge("init", tmp_path / "project", *options).stdout
    assert "Flipping is off" in output and re.search(r"after about 2[89] minutes", output)
    train = load_params(tmp_path / "project/params.yaml").train
    assert train.augment.flip == 0 and train.val_every == 2


@pytest.mark.parametrize(
    ("name", "lr", "epochs"), [("yolov7", 0.16, 300), ("yolov2", 0.00025, 160)]
)
def test_init_writes_a_papers_recipe_under_the_users_settings(tmp_path, name, lr, epochs):
    settings = f"model.name={name}", "train.batch=16", "train.augment.hue=0"
    yoloforge("init", tmp_path, "--paper", *(f"--set={setting}" for setting in settings))
    train = load_params(tmp_path / "params.yaml").train
    assert (train.optimiser, train.schedule, train.lr, train.epochs) == ("sgd", name, lr, epochs)
    assert train.augment.hue == 0 == train.augment.plain_ending


def test_init_warns_of_a_run_that_is_mostly_warm_up(tmp_path):
    data = easy_dataset(tmp_path / "data", {"train": 16, "val": 2, "test": 2})
    options = "--paper", "--set=model.name=yolov2", "--set=model.resolution=64", "--data", data
    done = yoloforge("init", tmp_path / "project", *options, "--set=train.batch=8")
    assert "warms up for 1,000 steps, and the run has only 320" in done.stderr


@pytest.mark.parametrize("with_data", [True, False])
def test_init_fits_its_choices_to_a_named_model(tmp_path, with_data):
    data = ["--data", easy_dataset(tmp_path / "data", {"train": 4})] * with_data
    yoloforge("init", tmp_path / "project", *data, "--set", "model.name=yolov7-w6")
    params = load_params(tmp_path / "project/params.yaml")
    assert params.model.backbone is None and params.search.max_gflops is None
    assert {side % 64 for side in (params.model.resolution, *params.search.resolution)} == {0}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "nowhere"], "nowhere: no such folder"),
        (["--data", "."], "inside the dataset"),
        (["--set", "train.epoch=3"], "did you mean train.epochs"),
        (["--set", "pretrain={epochs: 1, source: gone}"], "gone is not a folder"),
        (["--set", "pretrain.epochs=1", "--set", "train.freeze=[backbon]"], "no part 'backbon'"),
        (["--minutes", "5"], "--minutes needs --data"),
        (["--paper", "--set", "model.anchor_free=true"], "neither paper has a recipe"),
        (["--set", "train.epochs"], "write key=value"),
    ],
)
def test_a_failed_init_leaves_nothing(tmp_path, arguments, message):
    assert message in failure("init", "project", *arguments, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_mistake_stops_the_pipeline_before_any_work(tmp_path):
    yoloforge("init", tmp_path)
    text = (tmp_path / "params.yaml").read_text()
    for old, new, message in (
        ("opset:", "opsett:", "export.opsett"),
        ("data/demo.yaml", "gone", "gone: no such"),
    ):
        write(tmp_path / "params.yaml", text.replace(old, new))
        errors = run("dvc", "repro", cwd=tmp_path, ok=False).stderr
        assert message in errors and "Traceback" not in errors
        assert not (tmp_path / "build/dataset").exists()
    assert "nothing to pull" in failure("pull", cwd=tmp_path)


def test_a_users_edits_to_the_checkout_reach_no_new_project(tmp_path):
    package = shutil.copytree(REPOSITORY / "src/yoloforge", tmp_path / "checkout/src/yoloforge")
    for name in template_files():
        edited = (REPOSITORY / name).read_text().replace("seed: 0", "seed: 7") + "# mine\n"
        write(tmp_path / "checkout" / name, edited)
    run("yoloforge", "init", "new", cwd=tmp_path, env={"PYTHONPATH": str(package.parent)})
    assert [
        name for name in template_files() if "# mine" in (tmp_path / "new" / name).read_text()
    ] == []
    assert load_params(tmp_path / "new/params.yaml").seed == 0


@pytest.mark.parametrize(("workers", "passes", "batch"), [(2, 2, 16), (3, 1, 18), (1, 5, 20)])
def test_init_finds_the_demo_a_batch_for_any_workers_and_passes(tmp_path, workers, passes, batch):
    yoloforge(
        "init", tmp_path, f"--set=train.workers={workers}", f"--set=train.accumulate={passes}"
    )
    assert load_params(tmp_path / "params.yaml").train.batch == batch


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate model.onnx data --set data.group=clip", "takes only"),
        ("check data --format yolo --set data.format=coco", "one setting"),
        ("init new --format yolo --set data.format=coco", "one setting"),
        ("init new --format coco", "--format needs --data"),
        ("compare . . --labels val.json", "--labels is for results files"),
        ("compare a.json b.json --labels val.json --split test", "--split chooses"),
        ("node --join 127.0.0.1:1 --port 7000", "--port is the head's own"),
    ],
)
def test_no_command_takes_a_setting_that_it_would_not_use(tmp_path, arguments, message):
    assert message in failure(*arguments.split(), cwd=tmp_path)


def test_a_run_that_would_delete_a_users_file_stops_first(tmp_path, monkeypatch):
    yoloforge("init", tmp_path)
    monkeypatch.chdir(tmp_path)
    project = Project()
    outputs = [
        project.exported_int8,
        project.int8_file,
        project.weights,
        project.labels("val"),
        project.dataset / "val/00000.bin",
    ]
    for path in (*outputs, Path("build/export/model.engine"), Path("build/search/.DS_Store")):
        write(path, "")
    fingerprint.run(project)

    for name in ("build/search/notes.txt", "build/dataset/notes.txt", "build/int8/a/b.engine"):
        stray = write(Path(name), "mine")
        with pytest.raises(YoloforgeError, match=f"(?s)would delete.*{name}"):
            fingerprint.run(project)
        stray.unlink()


@pytest.mark.parametrize("loading_s", [0, 2])
def test_a_stage_ends_when_what_started_it_has_gone(tmp_path, loading_s):
    write(tmp_path / "params.yaml", "{}")
    stage = f"""
import pathlib, time
from yoloforge.stages import runner, start
start.run = lambda _: (pathlib.Path("began").touch(), time.sleep(30), print("outlived"))
time.sleep({loading_s})
runner.run_stage("start")
"""
    write(tmp_path / "stage.py", stage)
    starter = f"python stage.py & until [ {loading_s} != 0 -o -e began ]; do sleep 0.1; done; true"
    said = run(
        "setsid",
        "--wait",
        "sh",
        "-c",
        "eval $0",
        starter,
        "-",
        cwd=tmp_path,
        env={"DVC_STAGE": "x"},
    )
    assert said.stdout == said.stderr == ""
