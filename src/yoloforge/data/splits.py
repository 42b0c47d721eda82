"""Keeps the splits that a dataset gives, and makes those that it lacks from whole groups."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from yoloforge.data.audit.ann_index import connected_by_keys
from yoloforge.data.audit.duplicates import Duplicates, SplitIndices
from yoloforge.data.audit.scan import ImageScanner
from yoloforge.data.records import HELD_OUT, SPLITS, CheckedImage, Dataset, Splits

MADE_SHARES = {"test": 0.1, "val": 0.15}

_ROBOFLOW_VARIANT = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]+\.\w+$")
"""Roboflow names the augmented variants of one photo alike up to `.rf.`."""
_MAX_VARIANTS = 10
"""More files of one name than this are unrelated photos, all called something like image.jpg."""
_MAX_SCENE_SHARE = 1 - sum(MADE_SHARES.values()) / 2


def split(
    images: list[CheckedImage], pattern: str | None, scanner: ImageScanner, dataset: Dataset
) -> Splits:
    """Return the images of each split, without duplicates and with leaks marked.

    `pattern` is `data.group`.
    """
    groups = _groups(images, pattern, dataset)
    duplicates = Duplicates(images, scanner, dataset)
    indices: SplitIndices = {name: [] for name in SPLITS}
    for index, image in enumerate(images):
        indices[image.split].append(index)
    given = [name for name in SPLITS if indices[name]]
    if given == list(HELD_OUT):
        strays = [finding.file for finding in dataset.findings if finding.kind == "unlisted_image"]
        remedy = f"check the label file that should list {strays[0]!r}" if strays else "add train"
        dataset.fault("splits", f"there are val and test images but none to train on; {remedy}")
    elif given and "train" not in given:  # such as instances_val2017.json alone
        dataset.note("made_split", "train", f"every image is in {given[0]}; they are split anew")
        indices["train"] = indices[given[0]]
        indices[given[0]] = []

    duplicates.keep_out_of_training(indices)
    if indices["train"] and not all(indices.values()):
        _make_missing(indices, images, groups, duplicates.ann_index.scenes.tolist(), dataset)
    duplicates.drop_repeats(indices)
    duplicates.mark_leaks(indices, groups)
    return {name: [images[index] for index in members] for name, members in indices.items()}


def all_in_test(images: list[CheckedImage], scanner: ImageScanner, dataset: Dataset) -> Splits:
    """Return splits with every image in test, without duplicates."""
    indices = {"test": list(range(len(images)))}
    Duplicates(images, scanner, dataset).drop_repeats(indices)
    return {"train": [], "val": [], "test": [images[index] for index in indices["test"]]}


def _groups(images: list[CheckedImage], pattern: str | None, dataset: Dataset) -> list[str | None]:
    """Return each image's group, or None where it has none.

    The group is what `data.group` captures, or else matches, in the file's name or else its path.
    Without a pattern, it is the photo that each of Roboflow's files was made from.
    """
    if pattern is None:
        variants = (_ROBOFLOW_VARIANT.search(image.file) for image in images)
        originals = [variant and variant[1] for variant in variants]
        counts = Counter(originals)
        return [name if counts[name] <= _MAX_VARIANTS else None for name in originals]
    search = re.compile(pattern).search
    matches = [search(image.file.rpartition("/")[2]) or search(image.file) for image in images]
    unmatched = [image.file for image, match in zip(images, matches, strict=True) if not match]
    if unmatched and len(unmatched) == len(images):
        cause = f"{pattern} matches no file, such as {unmatched[0]!r}; fix it"
        dataset.fault("data.group", cause)
    for file in unmatched:
        dataset.note("ungrouped_image", file, "data.group does not match it; it is in no group")
    return [match and repr(match.groups() or match[0]) for match in matches]


def _make_missing(
    indices: SplitIndices,
    images: list[CheckedImage],
    groups: Sequence[str | None],
    all_scenes: Sequence[int],
    dataset: Dataset,
) -> None:
    """Move images from train to each empty split, keeping scenes and groups whole."""
    pool = indices["train"]
    scenes: list[int | None] = [all_scenes[index] for index in pool]
    ((largest, count),) = Counter(scenes).most_common(1)
    if count > max(1, _MAX_SCENE_SHARE * len(pool)):
        message = (
            f"{count:,} of the {len(pool):,} images are nearly identical, as from a fixed camera, "
            "which leaves too few to hold out; they are split apart unless data.group joins them"
        )
        dataset.note("one_scene", images[pool[scenes.index(largest)]].file, message)
        scenes = [None if scene == largest else scene for scene in scenes]
    keys = [_key(images[index], groups[index]) for index in pool]
    unit_members = defaultdict(list)
    unit_numbers = connected_by_keys(scenes, keys, [images[index].sha256 for index in pool])
    for index, key, number in zip(pool, keys, unit_numbers.tolist(), strict=True):
        unit_members[number].append((key, index))
    units = {min(unit)[0]: [index for _, index in unit] for unit in unit_members.values()}

    missing = [name for name in HELD_OUT if not indices[name]]
    sizes = {key: len({images[index].sha256 for index in unit}) for key, unit in units.items()}
    indices["train"] = []
    for key, name in assign_splits(sizes, missing).items():
        indices[name] += units[key]
    for name in ("train", *missing):
        indices[name].sort()
    for name in missing:
        outcome = (
            f"made from {len(indices[name]):,} images that would otherwise train"
            if indices[name]
            else "there are too few unrelated images to make one, so it will have no scores"
        )
        dataset.note("made_split", name, f"found no {name} split to keep; {outcome}")


def _key(image: CheckedImage, group: str | None) -> str:
    """Return a hash of the image's group, or else of its bytes."""
    return hashlib.sha256(ascii(group).encode()).hexdigest() if group else image.sha256


def assign_splits(sizes: Mapping[str, int], missing: Sequence[str]) -> dict[str, str]:
    """Return the split of each unit of images, given its hash and its number of images.

    The hash alone decides, so that adding an image moves no other. Only where that leaves a split
    under half or over twice its share, as with a few large units, are some moved to balance it.
    """
    position = {key: int(key[-8:], 16) / 2**32 for key in sizes}
    splits = dict.fromkeys(sorted(sizes, key=position.__getitem__), "train")
    total = sum(sizes.values())
    start = 0.0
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
        wanted = MADE_SHARES[name] * total
        spare = [key for key in splits if splits[key] == "train"]
        for key in spare[:-1]:
            if held[name] < wanted / 2 and held[name] + sizes[key] <= 2 * wanted:
                splits[key] = name
                held[name] += sizes[key]
        if not held[name] and len(spare) > 1:
            splits[min(spare, key=sizes.__getitem__)] = name
    return splits
