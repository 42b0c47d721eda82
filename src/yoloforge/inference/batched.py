"""A network's detections in many images, found in batches on its own device."""

import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from yoloforge.data.shards import Split
from yoloforge.inference.postprocessing import (
    CANDIDATES_PER_DETECTION,
    NMS_IOU,
    SCORING_CONFIDENCE,
    postprocess,
)
from yoloforge.models.network import InferenceModel, Network
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.detections import Detections
from yoloforge.structures.window import Window
from yoloforge.utils import console

ReadBatch = Callable[[list[int]], Tensor]
"""Some images' positions -> their letterboxed pixels, uint8 [image, y, x, 3]."""

_BATCH, _PIXELS_EACH, _DETECTIONS_EACH = 8, 640**2, 400
"""A batch has fewer images where each has more than this, since NMS takes memory squared."""
_MOST_READERS = 16


def coco_results(
    network: Network, split: Split, indices: Sequence[int] | None = None
) -> list[dict[str, Any]]:
    """The detections in all of a split's original images, or in those at `indices`."""
    indices = range(len(split)) if indices is None else indices
    sizes = {index: split.size(index) for index in indices}
    frames = {i: Window(size, network.spec.input_size_for(size)) for i, size in sizes.items()}

    def read(batch: list[int]) -> Tensor:
        return torch.from_numpy(np.stack([frames[i].pixels(split.image(i)) for i in batch]))

    title = f"Detecting in {split.name}"
    found = dict(console.track(detections(network, frames, read), title, len(indices)))
    return [
        result
        for index in indices
        for result in found[index].as_coco(split.images[index]["id"], split.class_ids)
    ]


@torch.no_grad()
def detections(
    network: Network, frames: dict[int, Window], read: ReadBatch
) -> Iterator[tuple[int, Detections]]:
    """Each image's position and its detections, for scoring. Threads read the coming batches."""
    spec, device = network.spec, next(network.parameters()).device
    model_for = cache(lambda size: InferenceModel(network, size))
    for batch, pixels in _read_ahead(_batches(frames, spec), read):
        own = [frames[index] for index in batch]
        images = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2) / 255
        # In true float32, as the ONNX file runs.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            boxes, scores = model_for(own[0].input_size)(images)
        if device.type == "cpu":  # where NMS over a whole batch would compare every image's boxes
            outputs = zip(boxes.numpy(), scores.numpy(), own, strict=True)
            found = [postprocess(*output, spec, SCORING_CONFIDENCE) for output in outputs]
        else:
            found = postprocess_on_device(boxes, scores, own, spec)
        yield from zip(batch, found, strict=True)


def postprocess_on_device(
    boxes: Tensor, scores: Tensor, frames: Sequence[Window], spec: ModelSpec
) -> list[Detections]:
    """What `postprocess` gives for each image, from one NMS. Only the survivors go to the host."""
    from torchvision.ops import nms  # which takes a second to load

    class_count, scores = scores.shape[2], scores.flatten(1)
    most = min(CANDIDATES_PER_DETECTION * spec.max_detections, scores.shape[1])
    scores, places = scores.nan_to_num(0).topk(most)  # [image, candidate]
    boxes = boxes.take_along_dim((places // class_count)[..., None], 1)

    windows = torch.tensor([frame.window for frame in frames]).to(boxes, non_blocking=True)[:, None]
    is_solid = boxes[..., 2:].minimum(windows[..., 2:]) > boxes[..., :2].maximum(windows[..., :2])
    images, ranks = ((scores >= SCORING_CONFIDENCE) & is_solid.all(-1)).nonzero(as_tuple=True)
    boxes, scores, classes = (t[images, ranks] for t in (boxes, scores, places % class_count))

    # Each class of each image moves to a square of its own. In a row, floats would lose pixels.
    groups, across = images * class_count + classes, math.isqrt(len(frames) * class_count) + 1
    span = 2 * boxes.abs().amax() + 1 if len(boxes) else 0
    shifts = span * torch.stack([groups % across, groups // across], 1).tile(2)
    kept = nms(boxes + shifts, scores, NMS_IOU).sort().values

    rows = torch.column_stack([images, classes, scores, boxes])[kept].cpu().numpy()
    return [_mapped_back(rows[rows[:, 0] == n], frame, spec) for n, frame in enumerate(frames)]


def _mapped_back(rows: NDArray[np.float32], frame: Window, spec: ModelSpec) -> Detections:
    rows = rows[: spec.max_detections]
    classes = rows[:, 1].astype(np.intp)
    labels = [spec.classes[number] for number in classes]
    return Detections(frame.to_original(rows[:, 3:]), rows[:, 2], labels, classes)


def _batches(frames: dict[int, Window], spec: ModelSpec) -> Iterator[list[int]]:
    """Groups images into batches that each have one input size."""
    by_size = defaultdict(list)
    for index, frame in frames.items():
        by_size[frame.input_size].append(index)
    for size, alike in by_size.items():
        load = max(1, math.prod(size) / _PIXELS_EACH, spec.max_detections / _DETECTIONS_EACH)
        count = max(1, int(_BATCH / load))
        yield from (alike[first : first + count] for first in range(0, len(alike), count))


def _read_ahead(
    batches: Iterator[list[int]], read: ReadBatch
) -> Iterator[tuple[list[int], Tensor]]:
    readers = min(os.cpu_count() or 1, _MOST_READERS)
    reads: deque[Future[tuple[list[int], Tensor]]] = deque()
    with ThreadPoolExecutor(readers) as threads:
        for batch in batches:
            reads.append(threads.submit(lambda own: (own, read(own)), batch))
            if len(reads) > readers:
                yield reads.popleft().result()
        while reads:
            yield reads.popleft().result()
