import numpy as np
import pytest
from support import coco_document, load, shared

from yoloforge.evaluation import average_precision
from yoloforge.evaluation.coco_scores import score
from yoloforge.evaluation.comparison import compare, on_common_labels
from yoloforge.evaluation.error_causes import CAUSES, Causes
from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.verdicts import inspect_split, uncertainty_and_causes

NAMES = {1: "cat", 2: "dog"}


def found(image, category, box, confidence=0.9):
    return {"image_id": image, "category_id": category, "bbox": list(box), "score": confidence}


def random_case(seed, images=8, skill=0.8):
    """Boxes of every size, some of them crowds, and detections with tied scores."""
    rng, annotations, results = np.random.default_rng(seed), [], []
    ids = rng.permutation(images).tolist()
    for image in ids:
        for _ in range(rng.integers(0, 6)):
            box = np.append(rng.integers(0, 60, 2), rng.integers(10, 130) + rng.integers(0, 9, 2))
            category = int(rng.integers(1, 3))
            annotations.append((image, category, box.tolist(), int(rng.random() < 0.1)))
            for _ in range(rng.integers(0, 3)):
                moved = box + rng.integers(-1, 2, 4) * box[2] // rng.integers(3, 20)
                guess = category if rng.random() < skill else 3 - category
                results.append(found(image, guess, moved.tolist(), round(rng.random(), 1)))
    return coco_document([(i, f"{i}.jpg", (200, 200)) for i in ids], annotations, NAMES), results


@pytest.mark.parametrize("seed", range(12))
def test_every_ap_and_curve_agrees_with_pycocotools(seed):
    labels, results = random_case(seed)
    matches, wanted = Matches.of(labels, results), score(labels, results)
    aps = average_precision.named_aps(
        average_precision.all_aps(matches, average_precision.resamples(8, 0))
    )
    assert {k: average_precision.point(v) for k, v in aps.items()} == pytest.approx(
        {key: wanted.scores[key] for key in aps}, abs=2e-6
    )
    for name, curve in average_precision.curves(matches).items():
        assert curve == pytest.approx(wanted.precision_at_50[name], abs=2e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_resample_scores_as_the_dataset_with_its_images_repeated(seed):
    labels, results = random_case(seed)
    for number, entry in enumerate(results):
        entry["score"] += number * 1e-6
    weights = average_precision.resamples(8, 2)
    drawn = [i for i, n in zip(labels["images"], weights[:, 2], strict=True) for _ in range(int(n))]

    def repeated(entries):
        return [
            e | {"image_id": n}
            for n, i in enumerate(drawn)
            for e in entries
            if e["image_id"] == i["id"]
        ]

    copies = {
        "images": [{"id": n} for n in range(8)],
        "annotations": repeated(labels["annotations"]),
    }
    ap = average_precision.named_aps(
        average_precision.all_aps(Matches.of(labels, results), weights)
    )["ap"][2]
    assert ap == pytest.approx(score(labels | copies, repeated(results)).scores["ap"], abs=2e-6)


def test_intervals_cover_the_ap_of_a_far_larger_sample():
    def ap50(seed, images, resamples):
        matches = Matches.of(*random_case(seed, images))
        return average_precision.named_aps(
            average_precision.all_aps(matches, average_precision.resamples(images, resamples))
        )["ap50"]

    truth = ap50(0, 3000, 0)[0]
    intervals = [average_precision.interval(ap50(seed, 60, 100)) for seed in range(1, 31)]
    assert sum(low <= truth <= high for low, high in intervals) >= 25
    assert np.mean([high - low for low, high in intervals]) < 0.25


def test_causes_agree_with_tidecv():
    """The figures are those of benchmarks/peers/tide.py, over the classes that have labels."""
    folder = shared("oracles/coco_scoring")
    matches = Matches.of(load(folder / "labels.json"), load(folder / "detections.json"))
    errors = uncertainty_and_causes(matches)["errors"]
    assert [errors[cause]["count"] for cause in CAUSES] == [83, 1, 0, 1, 0, 97]
    assert [errors[cause]["ap_lost"] for cause in CAUSES] == pytest.approx(
        [0.1674, 0.0025, 0.0000, 0.0002, 0.0000, 0.1051], abs=2e-4
    )


def test_case_39_each_planted_error_gets_its_own_cause():
    boxes = [(100 * n, 0, 50, 50) for n in range(5)]
    labels = coco_document([(1, "a.jpg", (999, 99))], [(1, 1, box, 0) for box in boxes], NAMES)
    results = [
        found(1, 1, boxes[0]),
        found(1, 1, (2, 0, 50, 50), 0.8),
        found(1, 2, boxes[1], 0.7),
        found(1, 1, (225, 0, 50, 50), 0.6),
        found(1, 2, (325, 0, 50, 50), 0.5),
        found(1, 1, (800, 0, 50, 50), 0.4),
        found(1, 1, boxes[4], 0.1),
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


def test_case_38_a_crowd_gives_every_model_the_same_objects():
    boxes = [(1, 1, (0, 0, 50, 50), 0), (1, 1, (100, 100, 300, 300), 1)]
    labels = coco_document([(1, "a.jpg", (999, 999))], boxes, NAMES)
    for in_crowd in (0, 3):
        results = [found(1, 1, (110 + 60 * n, 120, 40, 40)) for n in range(in_crowd)]
        split = inspect_split(Matches.of(labels, results), 0.25)
        assert (split["hits"], split["misses"], split["false_alarms"]) == (0, 1, 0)
        assert Causes.of(Matches.of(labels, results)).counts() == dict.fromkeys(CAUSES, 0) | {
            "missed": 1
        }


@pytest.mark.parametrize("seed", range(4))
def test_no_threshold_has_a_better_f1(seed):
    matches = Matches.of(*random_case(seed))

    def f1(confidence):
        outcomes = matches.above(confidence).outcomes[0, 0]
        return (outcomes == 1).sum() / ((outcomes >= 0).sum() + matches.counts[0].sum())

    assert f1(average_precision.best_confidence(matches)) == max(map(f1, set(matches.found.score)))


def test_nothing_to_score_is_no_crash():
    for labels in (coco_document([], [], NAMES), random_case(0)[0]):
        matches = Matches.of(labels, [])
        assert average_precision.best_confidence(matches) is None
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
    assert ap["difference"] == pytest.approx(gain, abs=3e-6) and 0 < ap["interval"][0] < gain
    assert int(result["better"][0]["file"][:-4]) < 9


def test_runs_on_different_labels_are_compared_on_the_same_images_and_classes():
    def run(images, classes):
        labels = coco_document(
            [(n, "", (9, 9)) for n in images], [(n, 1, (0, 0, 5, 5), 0) for n in images], classes
        )
        for image in labels["images"]:
            image["sha256"] = images[image["id"]]
        return labels, [found(n, 1, (n, 0, 5, 5)) for n in images]

    common = on_common_labels(
        run({1: "a", 2: "b"}, NAMES), run({1: "b", 2: "c"}, {1: "dog", 7: "cat"})
    )
    names = {category["id"]: category["name"] for category in common.labels["categories"]}
    assert [image["sha256"] for image in common.labels["images"]] == ["b"]
    assert [
        [(entry["image_id"], names[entry["category_id"]], entry["bbox"][0]) for entry in entries]
        for entries in (common.labels["annotations"], common.first, common.second)
    ] == [[(1, "dog", 0)], [(1, "cat", 2)], [(1, "dog", 1)]]
