"""Keeps the splits that a dataset gives, and makes those that it lacks from whole groups."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from yoloforge.data.audit.ann_index import joined
from yoloforge.data.audit.duplicates import Duplicates, Places
from yoloforge.data.audit.scan import ImageScanner
from yoloforge.data.records import HELD_OUT, SPLITS, Checked, Dataset, Splits

MADE_SHARES = {"test": 0.1, "val": 0.15}

_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]+\.\w+$")
"""Roboflow names the augmented copies of one photo alike up to `.rf.`."""
_MOST_VARIANTS = 10
"""More files of one name are unrelated photos, all called something like image.jpg."""
_MOST_IN_A_SCENE = 1 - sum(MADE_SHARES.values()) / 2


def split(
    images: list[Checked], pattern: str | None, scanner: ImageScanner, dataset: Dataset
) -> Splits:
    groups, copies = _groups(images, pattern, dataset), Duplicates(images, scanner, dataset)
    places: Places = {name: [] for name in SPLITS}
    for index, image in enumerate(images):
        places[image.split].append(index)
    given = [name for name in SPLITS if places[name]]
    if given == list(HELD_OUT):
        strays = [finding.file for finding in dataset.findings if finding.kind == "unlisted_image"]
        remedy = f"check the label file that should list {strays[0]!r}" if strays else "add train"
        dataset.fault("splits", f"there are val and test images but none to train on; {remedy}")
    elif given and "train" not in given:  # such as instances_val2017.json alone
        dataset.note("made_split", "train", f"every image is in {given[0]}; they are split anew")
        places["train"], places[given[0]] = places[given[0]], []

    copies.keep_out_of_training(places)
    if places["train"] and not all(places.values()):
        _make_missing(places, images, groups, copies.neighbours.scenes.tolist(), dataset)
    copies.drop_repeats(places)
    copies.mark_leaks(places, groups)
    return {name: [images[index] for index in members] for name, members in places.items()}


def all_in_test(images: list[Checked], scanner: ImageScanner, dataset: Dataset) -> Splits:
    places = {"test": list(range(len(images)))}
    Duplicates(images, scanner, dataset).drop_repeats(places)
    return {"train": [], "val": [], "test": [images[index] for index in places["test"]]}


def _groups(images: list[Checked], pattern: str | None, dataset: Dataset) -> list[str | None]:
    """What `data.group` captures, or else matches, in each file's name or else in its path.

    Without a pattern, the photo that each of Roboflow's files was made from.
    """
    if pattern is None:
        originals = [(found := _ROBOFLOW_COPY.search(i.file)) and found[1] for i in images]
        counts = Counter(originals)
        return [name if counts[name] <= _MOST_VARIANTS else None for name in originals]
    search = re.compile(pattern).search
    matches = [search(image.file.rpartition("/")[2]) or search(image.file) for image in images]
    strays = [image.file for image, match in zip(images, matches, strict=True) if not match]
    if strays and len(strays) == len(images):
        dataset.fault("data.group", f"{pattern} matches no file, such as {strays[0]!r}; mend it")
    for file in strays:
        dataset.note("ungrouped_image", file, "data.group does not match it; it is in no group")
    return [match and repr(match.groups() or match[0]) for match in matches]


def _make_missing(
    places: Places,
    images: list[Checked],
    groups: Sequence[str | None],
    all_scenes: Sequence[int],
    dataset: Dataset,
) -> None:
    pool = places["train"]
    scenes: list[int | None] = [all_scenes[index] for index in pool]
    ((largest, count),) = Counter(scenes).most_common(1)
    if count > max(1, _MOST_IN_A_SCENE * len(pool)):
        message = (
            f"{count:,} of the {len(pool):,} images are nearly identical, as from a fixed camera, "
            "which leaves too few to hold out; they are split apart unless data.group joins them"
        )
        dataset.note("one_scene", images[pool[scenes.index(largest)]].file, message)
        scenes = [None if scene == largest else scene for scene in scenes]
    keys = [_key(images[index], groups[index]) for index in pool]
    members = defaultdict(list)
    for index, key, number in zip(
        pool, keys, joined(scenes, keys, [images[i].sha256 for i in pool]).tolist(), strict=True
    ):
        members[number].append((key, index))
    units = {min(own)[0]: [index for _, index in own] for own in members.values()}

    missing = [name for name in HELD_OUT if not places[name]]
    sizes = {key: len({images[index].sha256 for index in own}) for key, own in units.items()}
    places["train"] = []
    for key, name in dealt(sizes, missing).items():
        places[name] += units[key]
    for name in ("train", *missing):
        places[name].sort()
    for name in missing:
        outcome = (
            f"made from {len(places[name]):,} images that would otherwise train"
            if places[name]
            else "there are too few unrelated images to make one, so it will have no scores"
        )
        dataset.note("made_split", name, f"found no {name} split to keep; {outcome}")


def _key(image: Checked, group: str | None) -> str:
    """A hash of the image's group, or else of its bytes."""
    return hashlib.sha256(ascii(group).encode()).hexdigest() if group else image.sha256


def dealt(sizes: Mapping[str, int], missing: Sequence[str]) -> dict[str, str]:
    """The split of each unit, given its hash and its number of images.

    The hash alone decides, so that adding an image moves no other. Only where that leaves a split
    under half or over twice its share, as with a few large units, are some moved to mend it.
    """
    position = {key: int(key[-8:], 16) / 2**32 for key in sizes}
    splits = dict.fromkeys(sorted(sizes, key=position.__getitem__), "train")
    start, total = 0.0, sum(sizes.values())
    for name, share in MADE_SHARES.items():
        if name in missing:
            splits |= {key: name for key in splits if start <= position[key] < start + share}
        start += share

    held = dict.fromkeys(missing, 0)
    for key in sorted(splits, key=sizes.__getitem__):
        if (name := splits[key]) in held:
            if held[name] + sizes[key] <= 2 * MADE_SHARES[name] * total:
                held[name] += sizes[key]
            else:
                splits[key] = "train"
    for name in missing:
        wanted, spare = MADE_SHARES[name] * total, [key for key in splits if splits[key] == "train"]
        for key in spare[:-1]:
            if held[name] < wanted / 2 and held[name] + sizes[key] <= 2 * wanted:
                splits[key], held[name] = name, held[name] + sizes[key]
        if not held[name] and len(spare) > 1:
            splits[min(spare, key=sizes.__getitem__)] = name
    return splits
