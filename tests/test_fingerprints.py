import sys

import pytest
from support import easy_dataset, picture, run, write

from yoloforge.config import DataParams
from yoloforge.fingerprints import data_fingerprint, data_is_away
from yoloforge.imports import code_fingerprint
from yoloforge.stages.fingerprint import STAGES


def test_a_fingerprint_covers_every_module_that_python_loads():
    script = """
import importlib, sys
for stage in sys.argv[1:]:
    importlib.import_module(f"yoloforge.stages.{stage}")
    print(*(sys.modules.pop(name).__file__ for name in [*sys.modules] if "yoloforge" in name))
"""
    lines = run(sys.executable, "-c", script, *STAGES).stdout.splitlines()
    for stage, loaded in zip(STAGES, map(str.split, lines), strict=True):
        covered = (*code_fingerprint(f"yoloforge.stages.{stage}"), "release.py")
        assert len(loaded) > 5 and [file for file in loaded if not file.endswith(covered)] == []


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("yoloforge/training/losses/yolov7.py", {"search", "train", "folds"}),
        ("yoloforge/training/classifier.py", {"pretrain"}),
        ("yoloforge/cluster/trials.py", {"search", "folds"}),
        ("yoloforge/data/formats/voc.py", {"ingest"}),
        ("yoloforge/deploy/onnx_files.py", {"search", "export"}),
        ("yoloforge/deploy/detector.py", {"export", "evaluate"}),
        ("yoloforge/reporting/report.html", {"inspect"}),
        ("yoloforge/reporting/viewer/dataset.py", set()),
        ("yoloforge/evaluation/suspects.py", {"inspect"}),
        ("ray", {"search", "train", "folds"}),
        ("onnxscript", {"search", "export"}),
    ],
)
def test_code_reruns_only_the_stages_that_run_it(name, stages):
    assert {s for s in STAGES if name in code_fingerprint(f"yoloforge.stages.{s}")} == stages


@pytest.mark.parametrize("way", ["label file", "data.images", "linked folder"])
def test_images_that_dvc_does_not_watch_are_fingerprinted(tmp_path, way):
    source = easy_dataset(tmp_path / "source", {"train": 2})
    assert data_fingerprint(DataParams(source=str(source))) is None
    images, params = source / "images", DataParams(source=str(source))
    if way == "label file":
        params = DataParams(source=str(write(source / "data.yaml", "names: [red, green]")))
    else:
        images = images.rename(tmp_path / "images")
        if way == "linked folder":
            (source / "images").symlink_to(images)
        else:
            params = DataParams(source=str(source), images=str(images))

    before = data_fingerprint(params)
    (images / "train/train0.png").touch()
    assert data_fingerprint(params) == before
    picture(images / "train/train0.png", seed=99)
    assert data_fingerprint(params) != before


def test_a_label_file_without_any_of_its_images_counts_as_away(tmp_path):
    data = DataParams(source=str(write(tmp_path / "labels.json", "{}")))
    assert data_is_away(data) and data_is_away(DataParams(source=str(tmp_path / "none")))
    picture(tmp_path / "images/a.png")
    assert not data_is_away(data)
