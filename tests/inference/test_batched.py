from dataclasses import replace

import pytest
import torch
from support import small_spec, used_network

from yoloforge.data.shards import Split
from yoloforge.inference.batched import postprocess_on_device
from yoloforge.inference.detector import Detector
from yoloforge.inference.postprocessing import SCORING_CONFIDENCE, postprocess
from yoloforge.inference.runtimes import in_pytorch
from yoloforge.inference.split_results import batched_results_in, results_in
from yoloforge.structures.window import Window


@pytest.mark.parametrize("seed", range(8))
def test_one_nms_for_a_batch_keeps_what_one_for_each_image_does(seed):
    """The batch has boxes in the padding, too many candidates, and an image with none."""
    torch.manual_seed(seed)
    classes = (1, 3, 80, 1200)[seed % 4]
    slots = 400
    corners = 160 * torch.rand(4, slots, 2) - 20
    boxes = torch.cat([corners, corners + 20 + 20 * torch.rand(4, slots, 2)], -1)
    scores = torch.stack([torch.randperm(slots * classes) for _ in range(4)]) / (slots * classes)
    scores = scores.view(4, slots, classes) ** 4 * torch.tensor([1, 0, 0.01, 1])[:, None, None]
    spec = replace(small_spec(classes), max_detections=(30, 300)[seed // 4])
    windows = [Window(size, (128, 128)) for size in ((640, 360), (99, 99), (50, 400), (70, 70))]
    batched = postprocess_on_device(boxes, scores, windows, spec)
    one_by_one = [
        postprocess(*outputs, spec, SCORING_CONFIDENCE)
        for outputs in zip(boxes.numpy(), scores.numpy(), windows, strict=True)
    ]
    assert list(map(list, batched)) == list(map(list, one_by_one))
    assert len(batched[0]) >= 30 > len(batched[1])
    assert not any(map(len, postprocess_on_device(boxes, 0 * scores, windows, spec)))


def test_batches_of_each_shape_give_the_detectors_results(easy):
    network = used_network(small_spec(resolution=96, extent=(1.0, 0.6))).fused()
    split = Split(easy, "train")
    network.spec = replace(network.spec, classes=tuple(split.class_ids), max_detections=5)
    one_by_one = results_in(Detector(in_pytorch(network), network.spec), split)
    batched = batched_results_in(network, split)
    assert len(batched) == len(one_by_one) == 5 * len(split)
    for result, expected in zip(batched, one_by_one, strict=True):
        assert result["image_id"] == expected["image_id"]
        assert result["score"] == pytest.approx(expected["score"], abs=2e-5)
