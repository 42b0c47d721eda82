"""Recognising the splits that a dataset gives, and making those that it lacks."""

import re
from collections.abc import Iterable
from pathlib import PurePath

MADE_SHARES = {"test": 0.1, "val": 0.15}

_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "dev": "val",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_FILLER_WORDS = {"annotations", "coco", "data", "images", "instances", "labels", "set", "split"}


def split_named(name: str) -> str | None:
    """The split that a name ends in: `valid` and `instances_val2017`, but not `test_tubes`."""
    words = [word for word in re.findall("[a-z]+", name.lower()) if word not in _FILLER_WORDS]
    if words[-2:] == ["test", "dev"]:  # COCO's name for a part of its test set
        return "test"
    return _SPLIT_WORDS.get(words[-1]) if words else None


def split_of_folder(folder: PurePath) -> str | None:
    """The split of the innermost folder that names one."""
    return next(filter(None, map(split_named, reversed(folder.parts))), None)


def made_split(sha256: str, missing: Iterable[str]) -> str:
    """Sends an image to one of the `missing` splits, or to train, by its bytes alone.

    So adding or renaming an image moves no other, and copies of an image stay together.
    """
    position, start = int(sha256[:8], 16) / 2**32, 0.0
    for split, share in MADE_SHARES.items():
        if start <= position < start + share and split in missing:
            return split
        start += share
    return "train"
