from types import SimpleNamespace

import numpy as np
import pytest
from support import coco_document

from yoloforge.data.records import Label
from yoloforge.evaluation.advice import next_steps
from yoloforge.evaluation.label_issues import LIKELY, find_suspects
from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.verdicts import inspect_split

NAMES = {1: "cat", 2: "dog"}


def good_model(side=lambda image: 50, sees=lambda image, category: True):
    """Return right labels in 40 images, and detections that are a little off."""
    rng = np.random.default_rng(0)
    annotations = []
    results = []
    for image in range(40):
        for category in NAMES:
            box = [100 * category, 10, side(image), side(image)]
            annotations.append((image, category, box, 0))
            if sees(image, category):
                moved = (box + rng.uniform(-0.03, 0.03, 4) * side(image)).round(1).tolist()
                entry = {"image_id": image, "category_id": category, "bbox": moved}
                results.append(entry | {"score": rng.uniform(0.7, 0.9)})
                results.append(entry | {"category_id": 3 - category, "score": 0.02})
    images = [(i, f"{i}.jpg", (640, 640)) for i in range(40)]
    return coco_document(images, annotations, NAMES), results


def test_each_kind_of_label_error_is_ranked_first_with_its_fix():
    labels, results = good_model()
    assert find_suspects(Matches.of(labels, results), "val") == []
    entries = labels["annotations"]
    entries[2]["category_id"] = 2
    entries[4]["bbox"] = [118, 10, 50, 50]
    entries.append(entries[6] | {"bbox": [400, 300, 40, 40]})
    entries.append(entries.pop(8) | {"bbox": [90, 0, 80, 80], "iscrowd": 1})  # A crowd is no error.
    del entries[0]
    suspects = find_suspects(Matches.of(labels, results), "val")
    assert min(suspect["score"] for suspect in suspects) >= LIKELY
    near_cat = {"label": "cat", "box": pytest.approx((100, 10, 150, 60), abs=3)}
    assert {s["file"]: (s["kind"], s["label"], s["box"], s["proposed"]) for s in suspects} == {
        "0.jpg": ("missing", None, near_cat["box"], near_cat),
        "1.jpg": ("class", "dog", (100, 10, 150, 60), {"label": "cat", "box": (100, 10, 150, 60)}),
        "2.jpg": ("location", "cat", (118, 10, 168, 60), near_cat),
        "3.jpg": ("spurious", "cat", (400, 300, 440, 340), None),
    }


def test_a_class_that_the_model_cannot_see_is_not_called_spurious():
    labels, results = good_model(sees=lambda image, category: category == 1 or image < 4)
    suspects = find_suspects(Matches.of(labels, results), "val")
    assert [suspect for suspect in suspects if suspect["score"] >= LIKELY] == []


def advice(labels, results, train=("cat", "cat", "dog")):
    matches = Matches.of(labels, results)
    split = type("Split", (SimpleNamespace,), {"__len__": lambda _: 40})
    fake = split(labels=[[Label(name, (0, 0, 1, 1))] for name in train], size=lambda _: (640, 640))
    splits = {"train": fake, "val": fake}
    return next_steps(inspect_split(matches, 0.25), splits, find_suspects(matches, "val"), 320)


def test_advice_names_what_holds_the_model_back():
    assert advice(*good_model())[0].startswith("Nothing stands out")
    weak = good_model(sees=lambda image, category: category == 1 or image < 9)
    assert advice(*weak)[0].startswith("Add images of dog (AP50 0.2")
    assert not any("images of dog" in step for step in advice(*weak, ("cat", "dog", "dog")))
    small = good_model(lambda image: 20 if image < 15 else 50, lambda image, _: image > 12)
    assert advice(*small)[0].startswith("Raise model.resolution. At 320 px, 30 val objects")
    labels, results = good_model()
    del labels["annotations"][:12:3]
    assert any(
        step.startswith("Check the labels. In val, 4 look") for step in advice(labels, results)
    )
