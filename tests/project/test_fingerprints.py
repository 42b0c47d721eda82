import builtins
import io
import sys
import time
from pathlib import Path

import pytest
from support import coco_document, easy_dataset, picture, rewrite_keeping_size_and_mtime, run, write

from yoloforge.config.schema import DataParams
from yoloforge.project.fingerprints import SourceAwayError, code_fingerprint, data_fingerprint
from yoloforge.project.paths import ProjectPaths
from yoloforge.project.pipeline import stages_of
from yoloforge.utils import file_hashes

STAGES = list(stages_of(ProjectPaths(Path())))[1:]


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
        ("training/loader/augment.py", {"search", "train", "folds"}),
        ("integrations/ray/workers.py", {"train", "folds"}),
        ("data/formats/voc.py", {"ingest"}),
        ("export/onnx_file.py", {"search", "export"}),
        ("inference/detector.py", {"export", "evaluate"}),
        ("report/templates/report.html", {"inspect"}),
        ("integrations/fiftyone/dataset.py", set()),
        ("integrations/mlflow/store.py", set()),
        ("evaluation/label_issues.py", {"inspect"}),
        ("onnx", {"start", "search", "pretrain", "train", "folds", "export", "evaluate"}),
        ("matplotlib", {"anchors", "search", "inspect"}),
        ("ray", set()),
        ("psutil", set()),
    ],
)
def test_code_reruns_only_the_stages_that_run_it(name, stages):
    assert {s for s in STAGES if name in code_fingerprint(f"yoloforge.stages.{s}")} == stages


def dataset(folder, way):
    """Make a dataset, and return its settings, a label file, and an image."""
    source = easy_dataset(folder / "source", {"train": 2})
    images = source / "images"
    label = source / "labels/train/train0.txt"
    settings = {"source": source}
    if way == "label file":
        settings["source"] = write(source / "data.yaml", "names: [red, green]")
    elif way == "coco file":
        document = coco_document([(0, "train0.png", (64, 64))], [(0, 1, (1, 1, 9, 9), 0)], {1: "a"})
        settings["source"] = label = write(source / "train.json", document)
    elif way != "folder":
        images = images.rename(folder / "images")
        if way == "linked folder":
            (source / "images").symlink_to(images)
        else:
            settings["images"] = images
    params = DataParams(**{name: str(path) for name, path in settings.items()})
    return params, label, images / "train/train0.png"


@pytest.fixture
def settled(monkeypatch):
    """Every file counts as old enough for its hash to be remembered."""
    monkeypatch.setattr(file_hashes, "_SETTLED_NS", 0)


@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize(
    "way", ["folder", "label file", "coco file", "data.images", "linked folder"]
)
def test_a_change_that_keeps_size_and_mtime_is_seen_and_a_touch_is_not(tmp_path, way):
    params, label, image = dataset(tmp_path, way)
    seen = [data_fingerprint(params, tmp_path / "cache")]
    image.touch()
    label.touch()
    assert data_fingerprint(params, tmp_path / "cache") == seen[0]
    for path, old, new in ((label, b"9", b"8"), (image, b"IEND", b"IENd")):
        time.sleep(0.02)  # a tick of the file system's clock
        rewrite_keeping_size_and_mtime(path, path.read_bytes().replace(old, new))
        seen.append(data_fingerprint(params, tmp_path / "cache"))
    assert len(set(seen)) == 3


@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize("way", ["folder", "coco file"])
def test_a_second_fingerprint_reads_only_what_was_touched(tmp_path, monkeypatch, way):
    params, label, _ = dataset(tmp_path, way)
    first = data_fingerprint(params, tmp_path / "cache")
    opened = []
    for module in (builtins, io):
        monkeypatch.setattr(
            module,
            "open",
            lambda path, *rest, plain=io.open, **options: (
                opened.append(str(path)) or plain(path, *rest, **options)
            ),
        )

    def read_again():
        opened.clear()
        assert data_fingerprint(params, tmp_path / "cache") == first
        return {Path(path).suffix for path in opened if "/source/" in path}

    assert read_again() == set()
    time.sleep(0.02)
    label.touch()
    assert ".png" not in read_again()


def test_a_file_that_has_just_changed_is_not_remembered(tmp_path):
    params, *_ = dataset(tmp_path, "folder")
    assert data_fingerprint(params, tmp_path / "cache") and not (tmp_path / "cache").exists()


def test_a_label_file_without_any_of_its_images_counts_as_away(tmp_path):
    document = coco_document([(0, "a.png", (64, 48))], [(0, 1, (1, 1, 9, 9), 0)], {1: "a"})
    data = DataParams(source=str(write(tmp_path / "labels.json", document)))
    cache = tmp_path / ".cache"
    for away in (data, DataParams(source=str(tmp_path / "none"))):
        with pytest.raises(SourceAwayError):
            data_fingerprint(away, cache)
    picture(tmp_path / "images/a.png")
    assert data_fingerprint(data, cache)
