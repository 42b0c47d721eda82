"""Recognising the splits that a dataset gives, and making those that it lacks."""

import re
from collections.abc import Iterable

MADE_SHARES = {"test": 0.1, "val": 0.15}

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
FILLER_WORDS = {
    "annotations",
    "coco",
    "data",
    "dataset",
    "images",
    "instances",
    "labels",
    "set",
    "split",
}
"""In the name of a file or folder, these tell nothing of which images it holds."""


def split_named(name: str, *, anywhere: bool = False) -> str | None:
    """The split that a name ends in, as `valid` and `instances_val2017` do.

    With `anywhere`, also one that it merely holds, as `val_v2` does, but so does `test_tubes`.
    """
    words = re.findall("[a-z]+", name.lower().replace("test-dev", "test"))
    words = [word.removesuffix("set") for word in words if word not in FILLER_WORDS]
    named = [_SPLIT_WORDS[w] for w in (words if anywhere else words[-1:]) if w in _SPLIT_WORDS]
    return named[-1] if named else None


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
