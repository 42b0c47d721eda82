"""Which classes of two versions of a dataset are the same, whatever they are called.

The boxes that both have tell. So a class is followed however it was renamed or merged: by
`data.classes` or in the source, and in a run that kept no record of either.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from yoloforge.data.store import Coco

Names = dict[str, str]


class CommonClasses(NamedTuple):
    """For each side, the name under which each of its classes is compared, if it is."""

    first: Names
    second: Names


def common_classes(first: Coco, second: Coco) -> CommonClasses:
    """Both hold the same images, under the same ids. Classes that one side merges count as one."""
    boxes = [_names_by_box(labels) for labels in (first, second)]
    pairs = Counter(_pairs(*boxes))
    counts = [Counter(name for names in own.values() for name in names) for own in boxes]
    known = [[category["name"] for category in x["categories"]] for x in (first, second)]

    def is_kept(name: str) -> bool:
        """Or the name has gone, or has passed to another class, as when two are swapped."""
        has_moved = any(name in pair for pair in pairs) and not pairs[name, name]
        return (
            name in known[0]
            and name in known[1]
            and not (has_moved and all(c[name] for c in counts))
        )

    kept = set(filter(is_kept, known[0]))
    links = [(name, name) for name in known[1] if name in kept] + [
        (old, new)
        for (old, new), count in pairs.items()
        if (old not in kept and 2 * count > counts[0][old])
        or (new not in kept and 2 * count > counts[1][new])
    ]
    groups = [({old}, {new}) for old, new in links]
    for old, new in links:  # those that share a class of either side join
        joined = [group for group in groups if old in group[0] or new in group[1]]
        groups = [group for group in groups if group not in joined]
        groups.append((set().union(*(g[0] for g in joined)), set().union(*(g[1] for g in joined))))
    common = CommonClasses({}, {})
    for olds, news in groups:
        name = " + ".join(sorted(news))
        common.first.update(dict.fromkeys(sorted(olds), name))
        common.second.update(dict.fromkeys(sorted(news), name))
    return common


def _names_by_box(labels: Coco) -> dict[object, list[str]]:
    names = {category["id"]: category["name"] for category in labels["categories"]}
    by_box: dict[object, list[str]] = defaultdict(list)
    for entry in labels["annotations"]:
        by_box[entry["image_id"], *map(round, entry["bbox"])].append(names[entry["category_id"]])
    return by_box


def _pairs(
    first: dict[object, list[str]], second: dict[object, list[str]]
) -> Iterator[tuple[str, str]]:
    """Each shared box's class on either side."""
    for box in (box for box in first if box in second):
        old, new = set(first[box]), set(second[box])
        yield from ((name, name) for name in sorted(old & new))
        if len(old - new) == len(new - old) == 1:
            yield min(old - new), min(new - old)
