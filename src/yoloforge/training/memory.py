"""How much of a GPU's memory a training step takes, counted without allocating any."""

import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from yoloforge.config.catalogue import input_sides
from yoloforge.config.schema import TrainParams
from yoloforge.models.network import build_meta_model
from yoloforge.models.spec import ModelSpec
from yoloforge.training.loader.augment import box_capacity
from yoloforge.training.loader.sampler import BATCHES_HELD

_RESERVED_BYTES = 10**9
"""For CUDA's context, and the workspaces of cuDNN and cuBLAS."""
_USABLE_SHARE = 0.75
"""The rest is for validation, and for what the allocator and the graphs' pool leave unused."""
_COPIES_OF_WEIGHTS = 12
"""Weights, EMA, best weights, gradient, rates, the optimiser's state and its temporaries."""
_BACKWARD = 1.15
"""The peak of the backward pass, beside the activations that it starts with."""
_COPIES_OF_LOGITS, _AUGMENTING_BYTES_PER_PIXEL = 8, 48
_CANDIDATES_PER_BOX, _COPIES_OF_CANDIDATES = 45, 2


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    fixed: float
    per_image_held: float
    """For each image of a worker's share of the batch."""
    per_image_passed: float
    """For each image that goes through the network at once."""

    @classmethod
    def of(cls, spec: ModelSpec, params: TrainParams, box_counts: list[int]) -> "Footprint":
        """At the largest input size, for training images with these numbers of boxes."""
        side = input_sides(spec, params.augment.multi_scale)[-1]
        network, kept = build_meta_model(spec), dict[object, int]()

        def keep(tensor: Tensor) -> Tensor:
            if tensor.dim() and len(tensor) == images:
                is_halved = params.speed.mixed_precision and tensor.is_floating_point()
                kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes() // (
                    1 + is_halved
                )
            return tensor

        images = 7  # which no layer has as its width, so that activations stand out from weights
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            heads = network(torch.empty(images, 3, side, side, device="meta"))
        activations = _BACKWARD * sum(kept.values()) / images
        logits = sum(head[0].nbytes for head in heads if head is not None)

        boxes = box_capacity(max(box_counts), statistics.mean(box_counts), params.augment)
        candidates = 4 * boxes * _CANDIDATES_PER_BOX * heads.lead.shape[-1]
        loss = _COPIES_OF_LOGITS * logits + _COPIES_OF_CANDIDATES * candidates
        pixels = BATCHES_HELD * 3 * spec.resolution**2 + _AUGMENTING_BYTES_PER_PIXEL * side**2
        weights = sum(parameter.nbytes for parameter in network.parameters())
        return cls(_COPIES_OF_WEIGHTS * weights, pixels, activations + loss)

    def total(self, images: int, passes: int = 1) -> float:
        """For a worker that takes so many images in each of so many passes."""
        return self.fixed + images * (passes * self.per_image_held + self.per_image_passed)

    def least_card(self, images: int, passes: int = 1) -> float:
        """The memory of the smallest GPU on which that is sure to fit."""
        return _RESERVED_BYTES + self.total(images, passes) / _USABLE_SHARE
