"""Recognises a split by the name of its file or folder."""

import re
from functools import lru_cache

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
FILLER_WORDS = (
    *("annotations", "bbox", "coco", "dataset", "data", "images", "instances", "labels"),
    *("list", "set", "split"),
)
"""Words in a file's or folder's name that tell nothing of which images it holds."""


def _words(name: str) -> list[str]:
    name = re.sub(r"^dev$", "val", name.lower().replace("test-dev", "test"))
    name = re.sub(r"train[\W_]val", "trainval", name)
    return re.findall("[a-z]+", re.sub("|".join(FILLER_WORDS), " ", name))


@lru_cache
def split_named(name: str, *, anywhere: bool = False) -> str | None:
    """Return the split that a name ends in, as `valid` and `instances_val2017` do.

    With `anywhere`, the split may be any word of the name, as in `val_v2`, but also `test_tubes`.
    """
    words = _words(name) if anywhere else _words(name)[-1:]
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def split_called(name: str) -> str | None:
    """Return the split that is a name's only meaningful word, so none for `dog_train`."""
    return split_named(name) if len(_words(name)) == 1 else None


@lru_cache(maxsize=4096)
def split_of_folders(innermost_first: tuple[str, ...], *, anywhere: bool) -> str | None:
    """Return the split that a file's folders are named for, if any.

    Names that are only a split's count first, and the outermost held-out one wins. So
    `test/train/` holds trains to test on, and `training/val/` is val.
    """
    called = list(filter(None, map(split_called, reversed(innermost_first))))
    named = (split_named(folder, anywhere=anywhere) for folder in innermost_first)
    return next(
        filter(None, [*(split for split in called if split != "train"), *called, *named]), None
    )
