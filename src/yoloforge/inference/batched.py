"""Detection in many images by a PyTorch network, in batches on the network's own device.

Validation picks a training's best epoch with this, so a training's key covers all that it imports.
"""

import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from yoloforge.inference.postprocessing import (
    CANDIDATES_PER_DETECTION,
    NMS_IOU,
    SCORING_CONFIDENCE,
    postprocess,
)
from yoloforge.models.network import InferenceModel, Network, as_input
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.detections import Detections
from yoloforge.structures.window import Window

ReadBatch = Callable[[list[int]], Tensor]
"""A function from windows' keys to their letterboxed pixels, uint8 [image, y, x, 3]."""

_BATCH = 8
_PIXELS_EACH = 640**2
"""A batch has fewer images where each has more pixels than this."""
_DETECTIONS_EACH = 400
"""A batch has fewer images where each may have more detections, since NMS takes memory squared."""
_MOST_READERS = 16


@torch.no_grad()
def detections(
    network: Network, windows: Mapping[int, Window], read: ReadBatch
) -> Iterator[tuple[int, Detections]]:
    """Yield each window's key and its detections for scoring, in pixels of its image.

    Windows of one input size come together. Threads read the coming batches.
    """
    spec = network.spec
    device = next(network.parameters()).device
    model_for = cache(lambda size: InferenceModel(network, size))
    for keys, pixels in _read_ahead(_batches(windows, spec), read):
        batch = [windows[key] for key in keys]
        images = as_input(pixels.to(device, non_blocking=True))
        # TF32 is off, so that the network runs in true float32 as the ONNX file does.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            boxes, scores = model_for(batch[0].input_size)(images)
        if device.type == "cpu":  # On a CPU, one NMS for a batch would compare all its boxes.
            outputs = zip(boxes.numpy(), scores.numpy(), batch, strict=True)
            in_inputs = [postprocess(*output, spec, SCORING_CONFIDENCE) for output in outputs]
        else:
            in_inputs = postprocess_on_device(boxes, scores, batch, spec)
        for key, in_input in zip(keys, in_inputs, strict=True):
            yield key, in_input.to_image(windows[key])


def postprocess_on_device(
    boxes: Tensor, scores: Tensor, windows: Sequence[Window], spec: ModelSpec
) -> list[Detections]:
    """Return what `postprocess` gives for each input of a batch at the scoring confidence.

    One NMS serves the whole batch, and only the boxes that it keeps go to the host.
    """
    class_count = scores.shape[2]
    scores = scores.flatten(1)
    most = min(CANDIDATES_PER_DETECTION * spec.max_detections, scores.shape[1])
    scores, candidates = scores.nan_to_num(0).topk(most)  # [image, candidate]
    boxes = boxes.take_along_dim((candidates // class_count)[..., None], 1)

    shown = torch.tensor([window.input_box for window in windows])
    shown = shown.to(boxes, non_blocking=True)[:, None]
    overlaps = boxes[..., 2:].minimum(shown[..., 2:]) > boxes[..., :2].maximum(shown[..., :2])
    images, ranks = ((scores >= SCORING_CONFIDENCE) & overlaps.all(-1)).nonzero(as_tuple=True)
    boxes = boxes[images, ranks]
    scores = scores[images, ranks]
    classes = candidates[images, ranks] % class_count

    groups = images * class_count + classes
    kept = _batched_nms(boxes, scores, groups, len(windows) * class_count)
    rows = torch.column_stack([images, classes, scores, boxes])[kept].cpu().numpy()
    by_image = (rows[rows[:, 0] == image][: spec.max_detections] for image in range(len(windows)))
    return [
        Detections.of(part[:, 3:], part[:, 2], part[:, 1].astype(np.intp), spec.classes)
        for part in by_image
    ]


def _batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return the positions of the boxes that NMS keeps in each group, in ascending order.

    Each group moves to its own cell of a square grid. In one row, as torchvision's `batched_nms`
    lays them, the coordinates would grow until float32 lost whole pixels.
    """
    from torchvision.ops import nms  # torchvision takes a second to load, and a CPU does without.

    columns = math.isqrt(group_count) + 1
    cell_side = 2 * boxes.abs().amax() + 1 if len(boxes) else 0
    shifts = cell_side * torch.stack([groups % columns, groups // columns], 1).tile(2)
    return nms(boxes + shifts, scores, NMS_IOU).sort().values


def _batches(windows: Mapping[int, Window], spec: ModelSpec) -> Iterator[list[int]]:
    """Group the windows' keys into batches that each have one input size."""
    by_size = defaultdict(list)
    for key, window in windows.items():
        by_size[window.input_size].append(key)
    for size, keys in by_size.items():
        load = max(1, math.prod(size) / _PIXELS_EACH, spec.max_detections / _DETECTIONS_EACH)
        count = max(1, int(_BATCH / load))
        yield from (keys[first : first + count] for first in range(0, len(keys), count))


def _read_ahead(
    batches: Iterator[list[int]], read: ReadBatch
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield each batch's keys and pixels in order, while threads read the next few."""
    readers = min(os.cpu_count() or 1, _MOST_READERS)
    reads: deque[Future[tuple[list[int], Tensor]]] = deque()
    with ThreadPoolExecutor(readers) as threads:
        for batch in batches:
            reads.append(threads.submit(lambda keys: (keys, read(keys)), batch))
            if len(reads) > readers:
                yield reads.popleft().result()
        while reads:
            yield reads.popleft().result()
