"""Scores a network on the val split while it trains."""

from pathlib import Path

import hotcoco
import torch

from yoloforge.data.images import Letterbox
from yoloforge.data.store import Split
from yoloforge.evaluation.detections import SCORING_CONFIDENCE, select
from yoloforge.models.network import Decoded, Network
from yoloforge.training.pool import as_input, load_pixels


class Validator:
    """Finds what `evaluate` would find. It scores with hotcoco: pycocotools' numbers, faster."""

    def __init__(self, split: Split, resolution: int, cache: Path, batch: int) -> None:
        self._split, self._resolution, self._batch = split, resolution, batch
        self._pixels = load_pixels(split, resolution, cache)
        self._labels = hotcoco.COCO(split.coco)

    @torch.no_grad()
    def __call__(self, network: Network) -> tuple[float | None, float | None]:
        """AP and AP50, which are undefined if the split has no objects."""
        if not self._split.has_objects:
            return None, None
        split, card, device = self._split, network.card, next(network.parameters()).device
        model, results = Decoded(network.fused(), self._resolution), []
        for start in range(0, len(split), self._batch):
            outputs = model(as_input(self._pixels[start : start + self._batch].to(device)))
            all_boxes, all_scores = (output.cpu().numpy() for output in outputs)
            for index, (boxes, scores) in enumerate(zip(all_boxes, all_scores, strict=True), start):
                frame = Letterbox(split.size(index), self._resolution)
                found = select(boxes, scores, frame, card, SCORING_CONFIDENCE)
                results += found.as_coco(split.images[index]["id"], split.class_ids)
        if not results:
            return 0.0, 0.0
        scorer = hotcoco.COCOeval(self._labels, self._labels.load_res(results), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summary_lines()
        scores = scorer.get_results()
        return round(scores["AP"], 6), round(scores["AP50"], 6)
