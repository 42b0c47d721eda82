"""The content of anchors.json, and its reader. It needs no PyTorch."""

from pathlib import Path
from typing import TypedDict

from yoloforge.config.catalogue import Anchors
from yoloforge.config.schema import AnchorMethod
from yoloforge.utils.files import read_versioned

FORMAT = 1


class AnchorSet(TypedDict):
    """One set of anchors, with its ratings on the training boxes."""

    anchors: Anchors
    mean_iou: float
    """The mean IoU of each box with the anchor nearest to it in shape."""
    best_possible_recall: float
    """The share of boxes that some anchor can reach."""


class AnchorsDocument(TypedDict):
    """The anchors that training uses, and the sets that they were chosen from."""

    format: int
    resolution: int
    """The long side of the image in whose pixels all sizes are given."""
    method: AnchorMethod
    anchors: Anchors
    sets: dict[AnchorMethod, AnchorSet]


def read_anchors(path: Path) -> AnchorsDocument:
    """Read anchors.json, or raise if another version wrote it. Its tuples come back as lists."""
    return read_versioned(path, FORMAT)
