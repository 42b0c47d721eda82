"""The `compare` command, on two projects whose classes differ."""

import json

import numpy as np
import pytest
from support import audit, coco_document, easy_dataset, write, yoloforge

from yoloforge.data.shard_writer import coco_labels
from yoloforge.evaluation.coco_scores import score
from yoloforge.evaluation.comparison import on_common_labels

CLASSES = ("cat", "dog", "puppy")


def project(folder, changes=(), fixes=(), is_recorded=True):
    """Write and score one model's results, where `changes` renames classes or leaves them out.

    It finds two objects in three, and takes each puppy for a dog as well.
    """
    names = [dict(changes).get(name, name) for name in CLASSES]
    ids = {name: number for number, name in enumerate(sorted(set(names) - {None}), 1)}
    rng = np.random.default_rng(0)
    labels = []
    results = {}
    for image in range(12):
        for position, name in enumerate(names):
            box = [30.0 * position, image, 20, 20]
            confidence = round(rng.uniform(0.2, 1), 3)
            if label := dict(fixes).get((image, position), name):
                labels.append((image, ids[label], box, 0))
            guesses = [(names[1], 0.5), (name, 1)] if CLASSES[position] == "puppy" else [(name, 1)]
            for guess, factor in guesses:
                if guess and (image + position) % 3:
                    results[image, ids[guess], tuple(box)] = confidence * factor
    images = [(image, f"{image}.jpg", (99, 99)) for image in range(12)]
    document = coco_document(images, labels, {number: name for name, number in ids.items()})
    for image in document["images"]:
        image["sha256"] = image["file_name"]
    document["info"] = {"classes": dict(changes)} if is_recorded else {}
    detections = [
        {"image_id": image, "category_id": category, "bbox": list(box), "score": confidence}
        for (image, category, box), confidence in results.items()
    ]
    write(folder / "build/dataset/val.json", document)
    write(folder / "reports/predictions/val.json", detections)
    return score(document, detections)


def compared(folder, *order):
    return json.loads(yoloforge("compare", *order, "--json", cwd=folder).stdout)


@pytest.mark.parametrize(
    "changes",
    [
        {"cat": "zebra"},
        {"cat": "dog", "dog": "cat"},
        {"cat": "dog", "dog": "puppy", "puppy": "young"},
        {"puppy": "dog"},
        {"puppy": "canine", "dog": "canine"},
    ],
    ids=str,
)
def test_a_renamed_or_merged_class_is_followed_in_either_direction(tmp_path, changes):
    project(tmp_path / "old")
    wanted = project(tmp_path / "new", changes).scores["ap"]
    for order in (("old", "new"), ("new", "old")):
        result = compared(tmp_path, *order)
        ap = result["scores"]["ap"]
        assert (ap["first"], ap["second"], ap["interval"]) == (wanted, wanted, [0, 0])
        assert result["left_out"] == {"first": [], "second": []}
    assert compared(tmp_path, "old", "new")["renamed"] == changes


def test_a_class_that_one_side_lacks_is_named_and_left_out(tmp_path):
    by_class = project(tmp_path / "old", {"dog": None}).by_class
    project(tmp_path / "new", {"cat": None})
    result = compared(tmp_path, "old", "new")
    assert result["left_out"] == {"first": ["cat"], "second": ["dog"]}
    ap = result["scores"]["ap"]
    assert ap["first"] == ap["second"] == by_class["puppy"]["ap"]
    printed = yoloforge("compare", "old", "new", cwd=tmp_path).stdout
    assert "only the second knows them: dog" in printed


@pytest.mark.parametrize("changes", [{"cat": "zebra"}, {"puppy": "dog"}], ids=str)
def test_a_change_in_the_source_is_followed_by_its_boxes(tmp_path, changes):
    project(tmp_path / "old")
    project(tmp_path / "new", changes, is_recorded=False)
    result = compared(tmp_path, "old", "new")
    assert result["renamed"] == changes
    assert result["scores"]["ap"]["difference"] == 0


@pytest.mark.parametrize("changes", [{"red": "green", "green": "red"}, {"*": "thing"}])
def test_ingest_records_what_is_to_be_followed(tmp_path, changes):
    source = easy_dataset(tmp_path, {"train": 3, "val": 2, "test": 1})
    old, new = (coco_labels(audit(source, classes=each), "val") for each in (None, changes))
    wanted = {name: changes.get(name, "thing") for name in ("red", "green")}
    assert on_common_labels((old, []), (new, [])).renamed == wanted


def test_fixed_labels_are_no_renaming(tmp_path):
    project(tmp_path / "old")
    wanted = project(tmp_path / "new", fixes={(image, 0): "dog" for image in range(8)})
    result = compared(tmp_path, "old", "new")
    assert result["renamed"] == {}
    assert result["scores"]["ap"]["first"] == wanted.scores["ap"]
