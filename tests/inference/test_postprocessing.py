import numpy as np
import pytest
import torch
from support import small_spec

from yoloforge.inference.postprocessing import batched_nms, postprocess
from yoloforge.structures.boxes import iou
from yoloforge.structures.window import Window


@pytest.mark.parametrize(("count", "threshold"), [(0, 0.5), (1, 0.5), (200, 0.3), (200, 0.65)])
def test_nms_keeps_what_a_plain_greedy_loop_does(count, threshold):
    rng = np.random.default_rng(count)
    corners = rng.uniform(0, 30, (count, 2))
    boxes = np.float32(np.hstack([corners, corners + rng.uniform(15, 30, (count, 2))]))
    scores = rng.random(count, np.float32)
    classes = rng.integers(0, 3, count)
    overlaps = iou(torch.tensor(boxes)[:, None], torch.tensor(boxes)).numpy()
    expected = []
    for index in np.argsort(-scores):
        rivals = [kept for kept in expected if classes[kept] == classes[index]]
        if all(overlaps[index, rival] <= threshold for rival in rivals):
            expected.append(index)
    assert batched_nms(boxes, scores, classes, threshold).tolist() == expected


def test_detections_are_in_input_pixels_and_a_box_in_the_padding_suppresses_nothing():
    window = Window((640, 320), (64, 64))
    boxes = np.float32([[0, 0, 20, 16], [0, 1, 20, 17], [30, 20, 70, 40]])
    scores = np.float32([[0.9, 0], [0.8, 0], [0, 0.7]])
    detections = postprocess(boxes, scores, window, small_spec(), 0.5)
    assert np.array_equal(detections.boxes, boxes[1:])
    assert detections.labels == ["class 0", "class 1"]
    in_image = np.array([[0, 0, 200, 10], [300, 40, 640, 240]])
    assert detections.to_image(window).boxes == pytest.approx(in_image)
