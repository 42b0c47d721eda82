"""Pascal VOC: an XML file for each image, and splits in ImageSets/Main or in folder names."""

from xml.etree.ElementTree import Element

from yoloforge.data.folder import Folder, stem_and_suffix, written_parts
from yoloforge.data.formats.parsing import declared_size, has_root, is_set, number, xml_in
from yoloforge.data.records import SPLITS, Dataset, Label, Record, class_name
from yoloforge.data.splits import split_named
from yoloforge.data.tree import File

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def label_files(folder: Folder) -> list[File]:
    files = folder.offered(".xml")
    return files if any(has_root(file, "annotation") for file in files) else []


def read(folder: Folder, files: list[File]) -> Dataset:
    dataset = Dataset("voc")
    listed = _listed_splits(folder, dataset)
    for file in files:
        with dataset.faults_at(file):
            root = xml_in(file)
            if root.tag != "annotation":
                dataset.note("other_file", file.name, "not a VOC annotation; not read")
                continue
            labels = tuple(map(_label, root.findall("object")))
            size = declared_size(_text(root, "size/width"), _text(root, "size/height"))
            if not (image := folder.image_of(file, _text(root, "filename"))):
                dataset.note("missing_image", file.name, "has no image; left out")
                continue
            split = listed.get(file.stem) or folder.split(file) or folder.split(image)
            if listed and split is None:
                dataset.note("unlisted_image", image.name, "in no list of ImageSets; left out")
                continue
            dataset.records.append(Record(image.name, image.read, labels, file.name, split, size))
    return dataset


def _text(element: Element, tag: str) -> str:
    return element.findtext(tag, "").strip()


def _label(element: Element) -> Label:
    x1, y1, x2, y2 = (number(_text(element, f"bndbox/{tag}"), f"<{tag}>") for tag in _CORNERS)
    name, difficult = class_name(_text(element, "name")), is_set(_text(element, "difficult"))
    return Label(name, (x1, y1, x2, y2), crowd=difficult)


def _listed_splits(folder: Folder, dataset: Dataset) -> dict[str, str]:
    """The split of each stem in its lists. Where they overlap, the held-out split wins."""
    # A class has lists of its own, such as cat_train.txt, and so have VOC's other tasks.
    lists = [f for f in folder.with_suffix(".txt") if f.stem.isalpha() and split_named(f.stem)]
    lists = [file for file in lists if "main" in file.folders] or lists
    stems = {file.stem for file in folder.with_suffix(".xml")}
    listed = {}
    for split in SPLITS:
        for file in (file for file in lists if split_named(file.stem) == split):
            for parts in filter(None, map(written_parts, file.text().splitlines())):
                stem = stem_and_suffix(parts[-1].removesuffix(".xml"))[0]
                stem = stem if stem in stems else stem.partition(" ")[0]  # as in `000005 -1`
                if stem in stems:
                    listed[stem] = split
                else:
                    message = f"listed in {file.name}, but has no XML file; left out"
                    dataset.note("missing_label_file", parts[-1], message)
    return listed
