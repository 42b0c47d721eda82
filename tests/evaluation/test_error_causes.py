import pytest
from random_detections import NAMES, detection, random_case
from support import coco_document, load, shared

from yoloforge.evaluation.average_precision import best_confidence
from yoloforge.evaluation.coco_scores import score
from yoloforge.evaluation.comparison import compare, on_common_labels
from yoloforge.evaluation.error_causes import CAUSES, Causes
from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.verdicts import inspect_split, uncertainty_and_causes


def test_causes_agree_with_tidecv():
    """The figures are those of benchmarks/peers/tide.py, over the classes that have labels."""
    folder = shared("oracles/coco_scoring")
    matches = Matches.of(load(folder / "labels.json"), load(folder / "detections.json"))
    errors = uncertainty_and_causes(matches)["errors"]
    assert [errors[cause]["count"] for cause in CAUSES] == [83, 1, 0, 1, 0, 97]
    assert [errors[cause]["ap_lost"] for cause in CAUSES] == pytest.approx(
        [0.1674, 0.0025, 0.0000, 0.0002, 0.0000, 0.1051], abs=2e-4
    )


def test_each_planted_error_gets_its_own_cause():
    boxes = [(100 * n, 0, 50, 50) for n in range(5)]
    labels = coco_document([(1, "a.jpg", (999, 99))], [(1, 1, box, 0) for box in boxes], NAMES)
    results = [
        detection(1, 1, boxes[0]),
        detection(1, 1, (2, 0, 50, 50), 0.8),
        detection(1, 2, boxes[1], 0.7),
        detection(1, 1, (225, 0, 50, 50), 0.6),
        detection(1, 2, (325, 0, 50, 50), 0.5),
        detection(1, 1, (800, 0, 50, 50), 0.4),
        detection(1, 1, boxes[4], 0.1),
    ]
    split = inspect_split(Matches.of(labels, results), 0.25)
    (image,) = split["images"]
    causes = [[box.get("cause") for box in image[side]] for side in ("detections", "labels")]
    assert causes[0] == [None, "duplicate", "class", "location", "both", "background"]
    assert causes[1] == [None, "class", "location", "missed", "missed"]
    assert [split["errors"][cause]["count"] for cause in CAUSES] == [1, 1, 1, 1, 1, 2]
    assert (image["detections"][3]["iou"], image["detections"][3]["other"]) == (0.333, 2)
    assert {(c["label"], c["detected"]): c["count"] for c in split["confusion"]} == {
        ("cat", "cat"): 1,
        ("cat", "dog"): 1,
        ("cat", None): 3,
        (None, "cat"): 3,
        (None, "dog"): 1,
    }


@pytest.mark.parametrize("seed", range(4))
def test_ap_lost_is_what_pycocotools_gains_when_the_errors_are_gone(seed):
    labels, results = random_case(seed, 20)
    results = [e | {"score": e["score"] + n * 1e-6} for n, e in enumerate(results)]
    split = inspect_split(Matches.of(labels, results), 0)
    causes = {box["score"]: box.get("cause") for i in split["images"] for box in i["detections"]}
    for cause in ("both", "duplicate", "background"):
        gone = [entry for entry in results if causes[entry["score"]] != cause]
        gain = score(labels, gone).scores["ap50"] - score(labels, results).scores["ap50"]
        assert split["errors"][cause]["ap_lost"] == pytest.approx(gain, abs=3e-6)


def test_a_crowd_gives_every_model_the_same_objects():
    boxes = [(1, 1, (0, 0, 50, 50), 0), (1, 1, (100, 100, 300, 300), 1)]
    labels = coco_document([(1, "a.jpg", (999, 999))], boxes, NAMES)
    for in_crowd in (0, 3):
        results = [detection(1, 1, (110 + 60 * n, 120, 40, 40)) for n in range(in_crowd)]
        split = inspect_split(Matches.of(labels, results), 0.25)
        assert (split["hits"], split["misses"], split["false_alarms"]) == (0, 1, 0)
        counts = Causes.of(Matches.of(labels, results)).counts()
        assert counts == dict.fromkeys(CAUSES, 0) | {"missed": 1}


def test_nothing_to_score_is_no_crash():
    for labels in (coco_document([], [], NAMES), random_case(0)[0]):
        matches = Matches.of(labels, [])
        assert best_confidence(matches) is None
        assert inspect_split(matches, 0.25)["hits"] == 0


def test_a_comparison_is_paired_and_names_the_images_that_changed():
    labels, results = random_case(1, 60)
    assert compare(labels, results, results)["scores"]["ap"]["interval"] == (0, 0)
    perfect = [
        e | {"score": 2} for e in labels["annotations"] if e["image_id"] < 9 and not e["iscrowd"]
    ]
    improved = perfect + [entry for entry in results if entry["image_id"] >= 9]
    result = compare(labels, results, improved)
    ap = result["scores"]["ap"]
    gain = score(labels, improved).scores["ap"] - score(labels, results).scores["ap"]
    assert ap["difference"] == pytest.approx(gain, abs=3e-6)
    assert 0 < ap["interval"][0] < gain
    assert int(result["better"][0]["file"][:-4]) < 9


def test_runs_on_different_labels_are_compared_on_the_same_images_and_classes():
    def run(images, classes):
        labels = coco_document(
            [(n, "", (9, 9)) for n in images], [(n, 1, (0, 0, 5, 5), 0) for n in images], classes
        )
        for image in labels["images"]:
            image["sha256"] = images[image["id"]]
        return labels, [detection(n, 1, (n, 0, 5, 5)) for n in images]

    common = on_common_labels(
        run({1: "a", 2: "b"}, NAMES), run({1: "b", 2: "c"}, {1: "dog", 7: "cat"})
    )
    names = {category["id"]: category["name"] for category in common.labels["categories"]}
    assert [image["sha256"] for image in common.labels["images"]] == ["b"]
    assert [
        [(entry["image_id"], names[entry["category_id"]], entry["bbox"][0]) for entry in entries]
        for entries in (common.labels["annotations"], common.first, common.second)
    ] == [[(1, "dog", 0)], [(1, "cat", 2)], [(1, "dog", 1)]]
