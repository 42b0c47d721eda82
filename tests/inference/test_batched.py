from dataclasses import replace

import pytest
import torch
from support import small_spec, used_network

from yoloforge.data.shards import Split
from yoloforge.inference.batched import coco_results, postprocess_on_device
from yoloforge.inference.detector import Detector
from yoloforge.inference.postprocessing import SCORING_CONFIDENCE, postprocess
from yoloforge.inference.runtimes import in_pytorch
from yoloforge.inference.split_results import results_in
from yoloforge.structures.window import Window


@pytest.mark.parametrize("seed", range(8))
def test_one_nms_for_a_batch_keeps_what_one_for_each_image_does(seed):
    """With boxes in the padding, more candidates than are looked at, and an image of none."""
    torch.manual_seed(seed)
    classes, slots = (1, 3, 80, 1200)[seed % 4], 400
    corners = 160 * torch.rand(4, slots, 2) - 20
    boxes = torch.cat([corners, corners + 20 + 20 * torch.rand(4, slots, 2)], -1)
    scores = torch.stack([torch.randperm(slots * classes) for _ in range(4)]) / (slots * classes)
    scores = scores.view(4, slots, classes) ** 4 * torch.tensor([1, 0, 0.01, 1])[:, None, None]
    spec = replace(small_spec(classes), max_detections=(30, 300)[seed // 4])
    frames = [Window(size, (128, 128)) for size in ((640, 360), (99, 99), (50, 400), (70, 70))]
    found = postprocess_on_device(boxes, scores, frames, spec)
    wanted = [
        postprocess(*own, spec, SCORING_CONFIDENCE)
        for own in zip(boxes.numpy(), scores.numpy(), frames, strict=True)
    ]
    assert list(map(list, found)) == list(map(list, wanted)) and len(found[0]) >= 30 > len(found[1])
    assert not any(map(len, postprocess_on_device(boxes, 0 * scores, frames, spec)))


def test_batches_of_each_shape_give_the_predictors_results(easy):
    network, split = (
        used_network(small_spec(resolution=96, extent=(1.0, 0.6))).fused(),
        Split(easy, "train"),
    )
    network.spec = replace(network.spec, classes=tuple(split.class_ids), max_detections=5)
    wanted = results_in(Detector(in_pytorch(network), network.spec), split)
    found = coco_results(network, split)
    assert len(found) == len(wanted) == 5 * len(split)
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours["image_id"] == theirs["image_id"]
        assert ours["score"] == pytest.approx(theirs["score"], abs=2e-5)
