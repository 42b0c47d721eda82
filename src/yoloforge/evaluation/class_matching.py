"""The matching of classes between two versions of a dataset, whatever they are called."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from yoloforge.data.classes import OTHERS, renamed
from yoloforge.data.shards import Coco

_ClassLink = tuple[str, str]
"""A class of the first dataset, and a class of the second that holds the same objects."""


class CommonClasses(NamedTuple):
    """The name under which each class of each side is compared. Unlinked classes are absent."""

    first: dict[str, str]
    second: dict[str, str]


def common_classes(first: Coco, second: Coco) -> CommonClasses:
    """Group the classes that are linked, so that those which one side merges count as one.

    Both sides must hold the same images, under the same ids.
    """
    olds, news = _names(first), _names(second)
    links = _links_by_setting(first, second)
    links |= _links_by_boxes(first, second, links)
    linked = np.zeros((len(olds) + len(news),) * 2, bool)
    for old, new in links:
        linked[olds.index(old), len(olds) + news.index(new)] = True
    _, groups = connected_components(linked, directed=False)
    old_groups = dict(zip(olds, groups[: len(olds)], strict=True))
    new_groups = dict(zip(news, groups[len(olds) :], strict=True))
    names = {
        group: " + ".join(name for name in news if new_groups[name] == group)
        for group in set(old_groups.values()) & set(new_groups.values())
    }
    return CommonClasses(
        {name: names[group] for name, group in old_groups.items() if group in names},
        {name: names[group] for name, group in new_groups.items() if group in names},
    )


def _links_by_setting(first: Coco, second: Coco) -> set[_ClassLink]:
    """Link the names that each side's `data.classes` gives to one class of the source."""
    olds, news = _names(first), _names(second)
    before, after = (labels.get("info", {}).get("classes", {}) for labels in (first, second))
    sources = {*olds, *news, *before, *after} - {OTHERS}
    pairs = ((renamed(source, before), renamed(source, after)) for source in sources)
    return {(old, new) for old, new in pairs if old and new and old in olds and new in news}


def _links_by_boxes(first: Coco, second: Coco, known: set[_ClassLink]) -> set[_ClassLink]:
    """Link each class that is left over to the one that has most of its boxes on the other side.

    That follows a class which was renamed or merged in the source.
    """
    olds, news = _classes_by_box(first), _classes_by_box(second)
    shared = Counter((olds[box], news[box]) for box in olds.keys() & news.keys())
    old_counts = Counter(olds.values())
    new_counts = Counter(news.values())
    linked_olds = {old for old, _ in known}
    linked_news = {new for _, new in known}
    return {
        (old, new)
        for (old, new), count in shared.items()
        if (old not in linked_olds and 2 * count > old_counts[old])
        or (new not in linked_news and 2 * count > new_counts[new])
    }


def _classes_by_box(labels: Coco) -> dict[object, str]:
    names = {category["id"]: category["name"] for category in labels["categories"]}
    return {
        (entry["image_id"], *map(round, entry["bbox"])): names[entry["category_id"]]
        for entry in labels["annotations"]
    }


def _names(labels: Coco) -> list[str]:
    return [category["name"] for category in labels["categories"]]
