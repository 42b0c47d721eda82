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
"""The memory set aside for CUDA's context, and for the workspaces of cuDNN and cuBLAS."""
_USABLE_FRACTION = 0.75
"""The fraction of the remaining memory that a step may take.

The rest is for validation, and for what the allocator and the graphs' pool leave unused.
"""
_COPIES_OF_WEIGHTS = 12
"""The weight-sized tensors: weights, EMA, best weights, gradient, learning rates, and the
optimiser's state and temporaries."""
_BACKWARD_PEAK = 1.15
"""The peak of the backward pass, as a multiple of the activations that it starts with."""
_AUGMENT_BYTES_PER_PIXEL = 48
_COPIES_OF_LOGITS = 8
_CANDIDATES_PER_BOX = 45
_COPIES_OF_CANDIDATES = 2
_PROBE_BATCH = 7
"""The batch of the traced pass. No layer is this wide, so activations stand out from weights."""


@dataclass(frozen=True)
class Footprint:
    """The GPU memory of a training step in bytes, as a linear function of the batch."""

    fixed: float
    """The bytes that do not depend on the batch."""
    per_image_held: float
    """The bytes for each image of a worker's batch."""
    per_image_passed: float
    """The bytes for each image that goes through the network at once."""

    @classmethod
    def of(cls, spec: ModelSpec, params: TrainParams, box_counts: list[int]) -> "Footprint":
        """Estimate the footprint at the largest input size, for images with so many boxes."""
        side = input_sides(spec, params.augment.multi_scale)[-1]
        network = build_meta_model(spec)
        saved_bytes: dict[object, int] = {}

        def count_activation(tensor: Tensor) -> Tensor:
            if tensor.dim() and len(tensor) == _PROBE_BATCH:
                storage = tensor.untyped_storage()
                is_bfloat16 = params.speed.mixed_precision and tensor.is_floating_point()
                saved_bytes[storage] = storage.nbytes() // 2 if is_bfloat16 else storage.nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count_activation, lambda tensor: tensor):
            heads = network(torch.empty(_PROBE_BATCH, 3, side, side, device="meta"))
        activations = _BACKWARD_PEAK * sum(saved_bytes.values()) / _PROBE_BATCH
        logits = sum(head[0].nbytes for head in heads if head is not None)

        boxes = box_capacity(max(box_counts), statistics.mean(box_counts), params.augment)
        candidates = 4 * boxes * _CANDIDATES_PER_BOX * heads.lead.shape[-1]
        loss = _COPIES_OF_LOGITS * logits + _COPIES_OF_CANDIDATES * candidates
        pixels = BATCHES_HELD * 3 * spec.resolution**2 + _AUGMENT_BYTES_PER_PIXEL * side**2
        weights = sum(parameter.nbytes for parameter in network.parameters())
        return cls(_COPIES_OF_WEIGHTS * weights, pixels, activations + loss)

    def total(self, images: int, passes: int = 1) -> float:
        """Return the bytes of a worker that accumulates `passes` passes of `images` each."""
        return self.fixed + images * (passes * self.per_image_held + self.per_image_passed)

    def min_gpu_bytes(self, images: int, passes: int = 1) -> float:
        """Return the memory of the smallest GPU on which `total` is sure to fit."""
        return _RESERVED_BYTES + self.total(images, passes) / _USABLE_FRACTION
