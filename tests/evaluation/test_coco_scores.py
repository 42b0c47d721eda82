import contextlib
import io

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from random_detections import detection
from support import coco_document, load, shared, small_spec

from yoloforge.evaluation.coco_scores import score
from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.verdicts import inspect_split
from yoloforge.inference.postprocessing import NMS_IOU, postprocess
from yoloforge.structures.window import Window


def labels_of(boxes, crowds=(), classes=None):
    annotations = [(1, 1, box, 0) for box in boxes] + [(1, 1, box, 1) for box in crowds]
    return coco_document([(1, "a.jpg", (2000, 2000))], annotations, classes or {1: "cat"})


def cat(box, confidence=0.9):
    return detection(1, 1, box, confidence)


def test_detections_in_a_crowd_are_no_false_alarms():
    labels = labels_of([(0, 0, 50, 50)], crowds=[(100, 100, 300, 300)])
    results = [cat((0, 0, 50, 50), 0.5)] + [cat((x, 120, 40, 40)) for x in (110, 200, 300)]
    assert score(labels, results).scores["ap"] == 1
    (image,) = inspect_split(Matches.of(labels, results), 0.25)["images"]
    assert (image["hits"], image["misses"], image["false_alarms"]) == (1, 0, 0)
    assert [box["verdict"] for box in image["detections"]] == ["ignored"] * 3 + ["hit"]


def test_one_of_two_objects_scores_51_of_101():
    result = score(labels_of([(0, 0, 50, 50), (100, 0, 50, 50)]), [cat((0, 0, 50, 50))])
    assert result.scores["ap"] == result.by_class["cat"]["ap"] == pytest.approx(51 / 101, abs=1e-6)
    assert sum(result.precision_at_50["cat"]) == 51


def test_annotation_id_0_is_no_miss():
    labels = labels_of([(0, 0, 50, 50), (100, 0, 50, 50)])
    assert labels["annotations"][0]["id"] == 0
    results = [cat(entry["bbox"]) for entry in labels["annotations"]]
    assert score(labels, results).scores["ap"] == 1


def test_no_detections_score_0_and_no_labels_are_undefined():
    result = score(labels_of([(0, 0, 50, 50)], classes={1: "cat", 2: "dog"}), [])
    assert (result.scores["ap"], result.scores["ap_small"]) == (0, None)
    assert result.by_class == {"cat": {"ap": 0, "ap50": 0}, "dog": {"ap": None, "ap50": None}}
    assert set(score(coco_document([], [], {1: "cat"}), []).scores.values()) == {None}


def test_more_than_100_objects_in_an_image_get_a_second_ap_and_a_warning():
    boxes = [(13 * i, 0, 10, 10) for i in range(150)]
    result = score(labels_of(boxes), [cat(box) for box in boxes])
    assert result.scores["ap"] == pytest.approx(67 / 101, abs=1e-6)
    assert result.scores["ap_at_300_detections"] == 1
    assert "150 objects" in result.warning
    assert score(labels_of(boxes[:100]), []).warning is None


@pytest.mark.parametrize("seed", range(5))
def test_verdicts_agree_with_pycocotools(seed):
    rng = np.random.default_rng(seed)

    def box():
        return [*rng.integers(0, 25, 2).tolist(), *rng.integers(20, 40, 2).tolist()]

    def pick(count):
        return int(rng.integers(1, count + 1))

    annotations = [(pick(6), pick(2), box(), int(rng.random() < 0.1)) for _ in range(50)]
    labels = coco_document(
        [(i, f"{i}.jpg", (99, 99)) for i in range(1, 8)], annotations, {1: "a", 2: "b"}
    )
    for entry in labels["annotations"]:
        entry |= {"id": entry["id"] + 1, "area": 1}
    results = [
        detection(box=box(), confidence=rng.random(), image=pick(7), category=pick(2))
        for _ in range(90)
    ]
    judged = inspect_split(Matches.of(labels, results), 0.25)

    with contextlib.redirect_stdout(io.StringIO()):
        gt = COCO()
        gt.dataset = labels
        gt.createIndex()
        scorer = COCOeval(gt, gt.loadRes([r for r in results if r["score"] >= 0.25]), "bbox")
        scorer.evaluate()
    wanted = {f"{i}.jpg": np.zeros(3, int) for i in range(1, 8)}
    for result in (r for r in scorer.evalImgs if r and r["aRng"] == [0, 1e10]):
        matched = result["gtMatches"][0] > 0
        objects = result["gtIgnore"] == 0
        counts = (
            (matched & objects).sum(),
            (~matched & objects).sum(),
            (result["dtMatches"][0] == 0).sum(),
        )
        wanted[f"{result['image_id']}.jpg"] += counts
    kinds = ("hits", "misses", "false_alarms")
    assert {i["file"]: [i[k] for k in kinds] for i in judged["images"]} == {
        k: v.tolist() for k, v in wanted.items()
    }
    assert [judged[k] for k in kinds] == sum(wanted.values()).tolist()
    assert [judged[k] for k in kinds] == [
        sum(c[k] for c in judged["classes"].values()) for k in kinds
    ]
    errors = [image["misses"] + image["false_alarms"] for image in judged["images"]]
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize("seed", range(3))
def test_nms_agrees_with_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    corner = rng.uniform(0, 20, (150, 2))
    boxes = np.hstack([corner, corner + rng.uniform(20, 44, (150, 2))]).astype(np.float32)
    scores = rng.random((150, 2), np.float32)

    def iou(a, b):
        overlap = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
        return overlap / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - overlap)

    kept = []
    for slot, k in sorted(
        zip(*np.nonzero(scores >= 0.3), strict=True), key=lambda pair: -scores[pair]
    ):
        if all(
            k != other_k or iou(boxes[slot], boxes[other]) <= NMS_IOU for other, other_k in kept
        ):
            kept.append((slot, k))
    detections = postprocess(boxes, scores, Window.square((64, 64), 64), small_spec(), 0.3)
    assert np.array_equal(detections.boxes, boxes[[slot for slot, _ in kept]])
    assert detections.labels == [f"class {k}" for _, k in kept]


def test_ap_without_leaks_is_that_of_the_other_images_alone():
    folder = shared("oracles/coco_scoring")
    labels = load(folder / "labels.json")
    results = load(folder / "detections.json")
    for image in labels["images"][::3]:
        image["leak"] = "a.jpg"
    unseen = {image["id"] for image in labels["images"] if "leak" not in image}
    part = labels | {
        "images": [image for image in labels["images"] if image["id"] in unseen],
        "annotations": [entry for entry in labels["annotations"] if entry["image_id"] in unseen],
    }
    wanted = score(part, [entry for entry in results if entry["image_id"] in unseen]).scores
    scores = score(labels, results).scores
    assert scores["ap"] == 0.504581 != wanted["ap"]
    assert "ap_without_leaks" not in wanted
    assert scores["ap_without_leaks"] == wanted["ap"]
    assert scores["ap50_without_leaks"] == wanted["ap50"]
