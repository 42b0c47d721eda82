"""A split decoded and resized once, and held on the training device."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL
import torch
from torch import Tensor

from yoloforge import console
from yoloforge.data import images
from yoloforge.data.images import Letterbox
from yoloforge.data.store import Split
from yoloforge.files import digest, file_digest, replacing


def cache_pixels(split: Split, resolution: int, cache: Path) -> Path:
    """The file of a split's letterboxed images, made unless the cache already has it."""
    decoder = PIL.__version__, file_digest(Path(images.__file__))
    key = digest([entry["sha256"] for entry in split.images], resolution, decoder)
    path = cache / "pixels" / f"{key}.npy"
    if path.exists():
        return path
    with replacing(path) as draft, ThreadPoolExecutor(os.cpu_count()) as threads:
        shape = len(split), resolution, resolution, 3
        pixels = np.lib.format.open_memmap(draft, "w+", np.uint8, shape)

        def fill(index: int) -> None:
            pixels[index] = Letterbox(split.size(index), resolution).pixels(split.image(index))

        filling = threads.map(fill, range(len(split)))
        list(console.track(filling, f"Decoding {split.name} at {resolution} px", len(split)))
        pixels.flush()
    return path


def load_pixels(split: Split, resolution: int, cache: Path) -> Tensor:
    """uint8 [image, y, x, 3]. The file is mapped, so processes on one machine share the memory."""
    return torch.from_numpy(np.load(cache_pixels(split, resolution, cache), mmap_mode="c"))


def as_input(pixels: Tensor) -> Tensor:
    """uint8 [batch, y, x, 3] -> what a network takes."""
    return pixels.permute(0, 3, 1, 2) / 255


@dataclass(frozen=True)
class Pool:
    """All boxes lie in one list. Image i has `counts[i]` of them, starting at `starts[i]`."""

    pixels: Tensor
    """uint8 [image, y, x, 3]"""
    windows: Tensor
    """[image, 4]: the part of the square that is image, and not padding."""
    starts: Tensor
    counts: Tensor
    boxes: Tensor
    classes: Tensor
    crowd: Tensor
    most_boxes: int
    """In any one image."""

    @classmethod
    def load(cls, split: Split, resolution: int, cache: Path, device: torch.device) -> "Pool":
        frames = [Letterbox(split.size(index), resolution) for index in range(len(split))]
        boxes = [
            frame.to_input(np.array([label.box for label in labels], np.float32).reshape(-1, 4))
            for frame, labels in zip(frames, split.labels, strict=True)
        ]
        labels = [label for labels in split.labels for label in labels]
        index_of = {name: index for index, name in enumerate(split.class_ids)}
        counts = torch.tensor([len(labels) for labels in split.labels])
        return cls(
            pixels=load_pixels(split, resolution, cache).to(device),
            windows=torch.tensor([f.window for f in frames], dtype=torch.float32, device=device),
            starts=(counts.cumsum(0) - counts).to(device),
            counts=counts.to(device),
            boxes=torch.from_numpy(np.concatenate(boxes)).to(device),
            classes=torch.tensor([index_of[label.name] for label in labels], device=device),
            crowd=torch.tensor([label.crowd for label in labels], device=device),
            most_boxes=int(counts.max()),
        )
