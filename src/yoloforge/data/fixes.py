"""fixes.yaml: the user's corrections, which ingest lays over the source's labels, in order."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from yoloforge.data.records import CheckedImage, Dataset, Label, Splits, class_name, loosely
from yoloforge.errors import DatasetError
from yoloforge.utils.files import atomic_write
from yoloforge.utils.yaml_files import read_yaml

FORMAT = 1
HASH_DIGITS = 12

_SAME_PX = 1.0
_HEADER = f"""\
# Corrections to the labels, which `ingest` applies in order. Delete a line to undo it.
# A label is [class, x1, y1, x2, y2], in pixels. `was` alone removes it, and `now` alone adds it.
yoloforge_fixes: {FORMAT}
fixes:
"""


class Fix(NamedTuple):
    """One correction to an image: a label removed, added or replaced, or the image dropped."""

    image: str
    sha256: str | None = None
    """The first digits of the image's hash, which find it if renamed and show if it is replaced."""
    was: Label | None = None
    """The label to remove."""
    now: Label | None = None
    """The label to add. With neither label, the image is dropped."""

    def line(self) -> str:
        """Return the fix as one line of YAML, whose strings and lists are written as JSON's."""
        labels = {"was": self.was, "now": self.now}
        change: dict[str, object] = {key: [x.name, *x.box] for key, x in labels.items() if x}
        values = {"image": self.image, **(change or {"drop": True})}
        values |= {"sha256": self.sha256} if self.sha256 else {}
        pairs = (f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
        return f"{{{', '.join(pairs)}}}"


def same_label(first: Label, second: Label) -> bool:
    """Return whether two labels have one class and, to a pixel, one box."""
    return first.name == second.name and gap_px(first, second) <= _SAME_PX


def gap_px(first: Label, second: Label) -> float:
    """Return the greatest distance between matching sides of two boxes."""
    return max(abs(a - b) for a, b in zip(first.box, second.box, strict=True))


def read_fixes(path: Path) -> list[Fix]:
    """Return the fixes in a file, in order. A missing file has none."""
    if not path.exists():
        return []
    match read_yaml(path):
        case {"yoloforge_fixes": int(version)} if version > FORMAT:
            raise DatasetError(f"{path}: format {version} is too new; upgrade yoloforge")
        case {"yoloforge_fixes": int(), "fixes": list() | None as entries}:
            return [
                _parse_fix(entry, f"{path}: fix number {n}")
                for n, entry in enumerate(entries or [], 1)
            ]
        case None:
            return []
    raise DatasetError(f"{path}: should hold `yoloforge_fixes: {FORMAT}` and a list of `fixes`")


def _parse_fix(entry: Any, place: str) -> Fix:
    def label(key: str) -> Label | None:
        match entry.get(key):
            case None:
                return None
            case [str() | int() as name, *corners] if (
                len(corners) == 4
                and str(name).strip()
                and all(
                    isinstance(value, int | float) and math.isfinite(value) for value in corners
                )
            ):
                x1, y1, x2, y2 = map(float, corners)
                return Label(class_name(name), (x1, y1, x2, y2))
        raise DatasetError(f"{place}: `{key}` should be [class, x1, y1, x2, y2]")

    def sha256() -> str | None:
        match entry.get("sha256"):
            case None:
                return None
            case str(digits) if re.fullmatch(f"[0-9a-fA-F]{{{HASH_DIGITS},}}", digits):
                return digits[:HASH_DIGITS].lower()
        raise DatasetError(f"{place}: `sha256` should be {HASH_DIGITS} or more digits, in quotes")

    keys = {"image", "sha256", "was", "now", "drop"}
    if isinstance(entry, dict) and entry.keys() <= keys and "image" in entry:
        fix = Fix(str(entry["image"]), sha256(), label("was"), label("now"))
        if bool(fix.was or fix.now) != (entry.get("drop") is True):
            return fix
    raise DatasetError(
        f"{place}: should have an `image`, and either `drop: true` or `was` and `now`"
    )


def edit_fixes(path: Path, added: Sequence[Fix], removed: Collection[Fix] = ()) -> None:
    """Add and remove fixes, keeping the rest of the file as its owner wrote it."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 1 << 20
    yaml.indent(sequence=4, offset=2)
    written = read_fixes(path)
    content = path.read_bytes() if path.exists() else b""
    document = yaml.load(content) or yaml.load(b"\n".join([content, _HEADER.encode()]).lstrip())
    entries = document["fixes"] = document["fixes"] or yaml.load("[]")
    entries.fa.set_block_style()
    for position in reversed([n for n, fix in enumerate(written) if fix in removed]):
        del entries[position]
    entries.extend(yaml.load(fix.line()) for fix in added)
    with atomic_write(path) as draft:
        yaml.dump(document, draft)


def apply_fixes(fixes: Sequence[Fix], splits: Splits, dataset: Dataset) -> Counter[str]:
    """Apply the fixes in order, and return how many changed each split.

    The splits are already made, so a fix moves no image.
    """
    split_of = {image.file: name for name, images in splits.items() for image in images}
    by_name = {}
    by_hash = defaultdict(list)
    for image in (image for images in splits.values() for image in images):
        by_name[image.file] = image
        by_hash[image.sha256[:HASH_DIGITS]].append(image)
    known = {label.name for image in by_name.values() for label in image.labels}
    known.update(dataset.classes)
    spelt = {loosely(old): new for old, new in dataset.changes.items()}
    spelt |= {loosely(name): name for name in sorted(known)}

    def current(label: Label | None) -> Label | None:
        """Return the label under its class's present name and spelling, or None if left out."""
        if label is None or label.name in known:
            return label
        name = dataset.changes.get(label.name, spelt.get(loosely(label.name), label.name))
        return label._replace(name=name) if name else None

    dropped = set()
    applied = Counter[str]()
    for fix in fixes:
        named = by_name.get(fix.image)
        same_bytes = by_hash[fix.sha256] if fix.sha256 else [named] if named else []
        found = named if any(named is each for each in same_bytes) else next(iter(same_bytes), None)
        if found is None:
            why = "the image has changed" if named else "the dataset has no such image"
        elif not (fix.was or fix.now):
            dropped.add(found.file)
            dataset.note("dropped_image", found.file, "dropped by fixes.yaml; left out")
            why = None
        else:
            why = _change_label(found, current(fix.was), current(fix.now), dataset)
        if why:
            dataset.note("stale_fix", fix.image, f"a fix no longer matches, as {why}; not applied")
        elif found:
            applied[split_of[found.file]] += 1
    for name, images in splits.items():
        splits[name] = [image for image in images if image.file not in dropped]
    return applied


def _change_label(
    image: CheckedImage, was: Label | None, now: Label | None, dataset: Dataset
) -> str | None:
    """Replace `was` by `now` in the image. Return why that cannot be done, or None."""
    labels = list(image.labels)
    if now:
        x1, y1, x2, y2 = (min(max(v, 0.0), s) for v, s in zip(now.box, image.size * 2, strict=True))
        if x1 >= x2 or y1 >= y2:
            return f"{now} has no area in the image"
        now = now._replace(box=(x1, y1, x2, y2))
    if was:
        alike = [label for label in labels if same_label(label, was)]
        if not alike:
            return f"{was} is not there"
        old = min(alike, key=lambda label: gap_px(label, was))
        position = labels.index(old)
        labels[position : position + 1] = [now._replace(crowd=old.crowd)] if now else []
        message = f"{old} is now {now}" if now else f"{old} is removed"
    elif not now:
        return "its class is left out"
    elif any(same_label(label, now) for label in labels):
        return f"{now} is there already"
    else:
        labels.append(now)
        message = f"{now} is added"
    image.labels = tuple(labels)
    dataset.note("fixed_label", image.file, f"{message}, by fixes.yaml", (now or old).box)
    return None
