"""Pascal VOC: an XML file for each image, and splits in ImageSets/Main or in folder names."""

from pathlib import Path, PurePath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from yoloforge.data.folder import Folder, read_text, written_parts
from yoloforge.data.images import IMAGE_SUFFIXES
from yoloforge.data.records import Dataset, Label, Record, class_name
from yoloforge.data.splits import split_named


def label_files(folder: Folder) -> list[Path]:
    files = folder.offered(".xml")
    is_voc = any(b"<annotation>" in head or b"<annotation " in head for head in map(_head, files))
    return files if is_voc else []


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024).lower()


def read(folder: Folder, files: list[Path]) -> Dataset:
    dataset = Dataset("voc")
    listed = _listed_splits(folder, dataset)
    for path in files:
        try:
            root = ElementTree.parse(path).getroot()
            for element in root.iter():
                element.tag = element.tag.lower()
            if root.tag != "annotation":
                dataset.note("other_file", folder.name(path), "not a VOC annotation; not read")
                continue
            labels = tuple(map(_label, root.findall("object")))
            size = round(_number(root, "size/width", 0)), round(_number(root, "size/height", 0))
        except (ParseError, LookupError, OverflowError, ValueError) as error:
            dataset.faults.append(f"{path}: {error}")
            continue

        split = listed.get(path.stem.lower()) or folder.split(path)
        # The name inside the file goes stale when images are renamed, so it comes second.
        written = root.findtext("filename", "")
        image = folder.image_of(path) or folder.image_named(written, path, split)
        if image is None:
            dataset.note("missing_image", folder.name(path), "has no image; left out")
            continue
        split = split or folder.split(image)
        if listed and split is None:
            dataset.note("unlisted_image", folder.name(image), "in no list of ImageSets; left out")
            continue
        dataset.records.append(
            Record(
                file=folder.name(image),
                image=image,
                labels=labels,
                split=split,
                size=size if all(size) else None,
            )
        )
    return dataset


def _label(element: Element) -> Label:
    name = class_name(element.findtext("name", ""))
    if not name:
        raise ValueError("an <object> has no <name>")
    x1, y1, x2, y2 = (_number(element, f"bndbox/{t}") for t in ("xmin", "ymin", "xmax", "ymax"))
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return Label(name, (x1, y1, x2, y2), crowd=difficult)


def _number(element: Element, tag: str, default: float | None = None) -> float:
    text = element.findtext(tag, "").strip()
    if not text and default is not None:
        return default
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"<{tag}> is {text!r}, but must be a number") from None


def _listed_splits(folder: Folder, dataset: Dataset) -> dict[str, str]:
    """The split of each stem in ImageSets. Where lists overlap, the held-out split wins."""
    lists = [
        path
        for path in folder.with_suffix(".txt")
        if path.parent.name.lower() in ("main", "imagesets")
        and path.stem.isalpha()  # not a class's own list, such as cat_train.txt
        and split_named(path.stem)
    ]
    stems = {path.stem.lower() for path in folder.with_suffix(".xml")}
    listed = {}
    for split in ("train", "val", "test"):
        for path in (path for path in lists if split_named(path.stem) == split):
            for parts in filter(None, map(written_parts, read_text(path).splitlines())):
                entry = PurePath(parts[-1])
                stem = entry.stem if entry.suffix in {*IMAGE_SUFFIXES, ".xml"} else entry.name
                if stem not in stems and stem not in listed:
                    message = f"listed in {folder.name(path)}, but has no XML file; left out"
                    dataset.note("missing_label_file", stem, message)
                listed[stem] = split
    return listed
