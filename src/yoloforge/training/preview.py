"""A picture of an augmented training batch, as the network sees it."""

from dataclasses import replace

import torch
from PIL import Image

from yoloforge.training.job import Job
from yoloforge.training.loader.augment import Augmenter
from yoloforge.training.loader.batch_loader import BatchLoader
from yoloforge.utils.drawing import class_colour, contact_sheet, draw_boxes

_MAX_IMAGES = 12
_SIDE = 400
_IGNORED_COLOUR = (170, 170, 170)


def first_batch_picture(job: Job) -> Image.Image:
    """Draw the start of the first batch with its boxes. Ignored regions are grey and unnamed."""
    sampler = replace(job.sampler, ranks=1)
    loader = BatchLoader(job.cached_dataset("train"), sampler, 0, torch.device("cpu"))
    augment = Augmenter(loader.buffer, job.params.augment)
    images, targets, _ = augment(next(loader.draws(0)), job.spec.resolution)
    scale = _SIDE / job.spec.resolution
    names = job.spec.classes
    pictures = []
    for image, boxes, classes, valid, ignored in zip(images[:_MAX_IMAGES], *targets, strict=False):
        marks = [(box, "", _IGNORED_COLOUR) for box in (scale * ignored[ignored.any(1)]).tolist()]
        objects = zip((scale * boxes[valid]).tolist(), classes[valid].tolist(), strict=True)
        marks += [(box, names[index], class_colour(index)) for box, index in objects]
        picture = Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy())
        pictures.append(draw_boxes(picture.resize((_SIDE, _SIDE)), marks))
    return contact_sheet(pictures)
