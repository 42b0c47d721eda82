"""Recognising a split by its name."""

import re
from functools import lru_cache

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
FILLER_WORDS = {
    "annotations",
    "bbox",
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


@lru_cache
def split_named(name: str, *, anywhere: bool = False) -> str | None:
    """The split that a name ends in, as `valid` and `instances_val2017` do.

    With `anywhere`, also one that it merely holds, as `val_v2` does, but so does `test_tubes`.
    """
    words = re.findall("[a-z]+", name.lower().replace("test-dev", "test"))
    words = [word.removesuffix("set") for word in words if word not in FILLER_WORDS]
    named = [_SPLIT_WORDS[w] for w in (words if anywhere else words[-1:]) if w in _SPLIT_WORDS]
    return named[-1] if named else None
