"""Opens what the first release stored: its model files, its registered model and its project.

tests/released/make.py made the project, with that release's code.
"""

import json
import re
import sys

import pytest
from released import archive
from support import load, repro, require, run, runs_of, yoloforge

from yoloforge import Detector
from yoloforge.data.fixes import read_fixes
from yoloforge.data.records import SPLITS
from yoloforge.data.shards import Split
from yoloforge.integrations.fiftyone.database import find_mongod
from yoloforge.utils.libraries import SETTINGS as OFFLINE
from yoloforge.utils.servers import LOOPBACK, free_port, serving
from yoloforge.utils.yaml_files import read_yaml

EXPECTED = load(archive.EXPECTED)
ONNX = "build/export/model.onnx"
PHOTO = "photos/00.png"
REGISTERED = "models:/cells@production"

SERVE = """
import json, sys
from pathlib import Path
import mlflow
model = mlflow.pyfunc.load_model(sys.argv[1])
(result,) = model.predict({"image": [Path(sys.argv[2]).read_bytes()]})
print(json.dumps(result["detections"]))
"""
VIEW_AND_PULL = """
import json
from yoloforge.integrations.fiftyone.dataset import up_to_date
from yoloforge.integrations.fiftyone.pulling import pull
from yoloforge.project.paths import Project
dataset = up_to_date(Project())
tags = {s.file: [s.tags, [box.tags for box in s.labels.detections]] for s in dataset}
pull(Project())
print(json.dumps(tags))
"""


def assert_same_boxes(detections, expected):
    assert [each["label"] for each in detections] == [each["label"] for each in expected] != []
    for detection, wanted in zip(detections, expected, strict=True):
        assert detection["box"] == pytest.approx(wanted["box"], abs=0.02)
        assert detection["score"] == pytest.approx(wanted["score"], abs=2e-4)


def contents(project):
    """Return the bytes of every file, but for DVC's own scratch files."""
    files = (path for path in project.rglob("*") if path.is_file())
    named = {path.relative_to(project).as_posix(): path for path in files}
    return {name: path.read_bytes() for name, path in named.items() if ".dvc/tmp/" not in name}


def labels_by_file(project):
    """Return each ingested image's split and labels."""
    splits = [Split(project / "build/dataset", name) for name in SPLITS]
    return {
        image["file_name"]: (split.name, labels)
        for split in splits
        for image, labels in zip(split.images, split.labels, strict=True)
    }


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The project as the release left it."""
    return archive.unpack(tmp_path_factory.mktemp("released") / "cells")


@pytest.fixture
def stale(tmp_path):
    """The same project, for a test to change."""
    return archive.unpack(tmp_path / "cells")


@pytest.fixture(scope="module")
def rerun(tmp_path_factory):
    """The project after `yoloforge upgrade` and one short `dvc repro`."""
    project = archive.unpack(tmp_path_factory.mktemp("rerun") / "cells")
    yoloforge("upgrade", cwd=project)
    params = project / "params.yaml"
    params.write_text(params.read_text().replace("epochs: 60", "epochs: 2"))
    assert {"ingest", "train", "inspect", "deploy"} <= repro(project)
    return project


@pytest.mark.parametrize("model", EXPECTED["boxes"])
def test_a_released_model_file_gives_the_same_boxes(released, model):
    detector = Detector.load(released / model)
    for photo, expected in EXPECTED["boxes"][model].items():
        assert_same_boxes(detector(released / photo).as_json(), expected)


def test_predict_gives_the_same_boxes_with_the_registered_model(released):
    (result,) = json.loads(yoloforge("predict", REGISTERED, PHOTO, "--json", cwd=released).stdout)
    assert_same_boxes(result["detections"], EXPECTED["boxes"][ONNX][PHOTO])


def test_mlflow_alone_gives_the_same_boxes_with_the_registered_model(released):
    settings = OFFLINE | {"MLFLOW_TRACKING_URI": f"sqlite:///{released}/mlflow.db"}
    done = run(sys.executable, "-c", SERVE, REGISTERED, PHOTO, cwd=released, env=settings)
    assert_same_boxes(json.loads(done.stdout), EXPECTED["boxes"][ONNX][PHOTO])


def test_a_stale_project_is_told_to_upgrade_and_loses_nothing(stale):
    before = contents(stale)
    assert "yoloforge upgrade" in run("dvc", "repro", cwd=stale, ok=False).stderr
    after = contents(stale)
    assert [name for name in before if after.get(name) != before[name]] == []


def test_an_upgrade_keeps_what_the_user_wrote_and_a_second_changes_nothing(stale, released):
    before = contents(stale)
    yoloforge("upgrade", cwd=stale)
    after = contents(stale)
    changed = [name for name in before if after.get(name) != before[name]]
    assert [name for name in changed if not name.startswith("pipeline/")] == ["dvc.yaml"]
    assert b"# Agreed with the lab.\nseed: 7  # our lucky number\n" in after["params.yaml"]
    assert b"  # Our server reads this file.\n  deploy:\n" in after["dvc.yaml"]
    users_stage = read_yaml(released / "dvc.yaml")["stages"]["deploy"]
    assert read_yaml(stale / "dvc.yaml")["stages"]["deploy"] == users_stage

    assert "up to date" in yoloforge("upgrade", cwd=stale).stdout
    assert contents(stale) == after


def test_an_upgrade_keeps_a_comment_above_each_stage(stale):
    file = stale / "dvc.yaml"
    commented = re.sub(r"(?m)^  (\w+):$", r"  # About \1.\n  \1:", file.read_text())
    file.write_text(commented)
    yoloforge("upgrade", cwd=stale)
    comments = re.findall(r"  # About \w+\.\n  \w+:\n", commented)
    assert len(comments) == 12
    assert [comment for comment in comments if comment not in file.read_text()] == []


def test_a_run_after_the_upgrade_keeps_the_splits_and_applies_the_fixes(rerun, released):
    assert read_fixes(rerun / "fixes.yaml")[:3] == read_fixes(released / "fixes.yaml")
    expected = labels_by_file(released)
    del expected[EXPECTED["image_dropped"]]
    del expected[EXPECTED["label_dropped"]][1][0]
    moved = expected[EXPECTED["label_moved"]][1]
    moved[0] = moved[0]._replace(box=(12, 12, 36, 36))
    assert labels_by_file(rerun) == expected
    assert {split for split, _ in expected.values()} == set(SPLITS)


def test_a_run_after_the_upgrade_feeds_the_users_stage_and_keeps_the_git_tag(rerun, released):
    deployed = (rerun / "deployed.onnx").read_bytes()
    assert deployed == (rerun / ONNX).read_bytes() != (released / ONNX).read_bytes()
    tagged = run("git", "show", "v1:reports/metrics.json", cwd=rerun).stdout
    assert json.loads(tagged) == load(released / "reports/metrics.json")


def test_a_run_after_the_upgrade_joins_the_mlflow_history_and_keeps_the_alias(rerun, released):
    _, (old,) = runs_of(released)
    _, (new, kept) = runs_of(rerun)
    assert kept.info.run_id == old.info.run_id
    assert kept.data.to_dictionary() == old.data.to_dictionary()
    assert new.info.experiment_id == old.info.experiment_id
    assert new.info.status == kept.info.status == "FINISHED"
    assert (new.data.params["seed"], new.data.params["train.epochs"]) == ("7", "2")

    (result,) = json.loads(yoloforge("predict", REGISTERED, PHOTO, "--json", cwd=rerun).stdout)
    assert_same_boxes(result["detections"], EXPECTED["boxes"][ONNX][PHOTO])


def test_the_viewer_keeps_its_tags_and_the_one_not_yet_pulled_can_be(rerun, released, tmp_path):
    mongod = require(find_mongod(), "MongoDB")
    port = free_port()
    uri = f"mongodb://{LOOPBACK}:{port}"
    command = [mongod, f"--dbpath={tmp_path}", f"--bind_ip={LOOPBACK}", f"--port={port}"]
    with serving("MongoDB", [*command, "--nounixsocket"], port, tmp_path / "mongod.log"):
        archive.restore_viewer(rerun, uri)
        settings = OFFLINE | {"FIFTYONE_DATABASE_URI": uri}
        done = run(sys.executable, "-c", VIEW_AND_PULL, cwd=rerun, env=settings)
    tags = json.loads(done.stdout)
    assert tags[EXPECTED["own_tags"]] == [["blurry"], [["ask the lab"], []]]
    assert tags[EXPECTED["not_pulled"]] == [["drop"], [[], []]]
    assert tags.keys() == labels_by_file(rerun).keys()

    *earlier, pulled = read_fixes(rerun / "fixes.yaml")
    assert earlier == read_fixes(released / "fixes.yaml")
    assert (pulled.image, pulled.was, pulled.now) == (EXPECTED["not_pulled"], None, None)
