"""CVAT XML, for images or for a video's frames: one file for a task or a project."""

from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from yoloforge.data.formats import parsing
from yoloforge.data.formats.parsing import declared_size, has_root, is_set, parse_number, parse_xml
from yoloforge.data.records import Dataset, Label, Record, class_name
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex
from yoloforge.data.source.split_names import split_named
from yoloforge.structures.box_formats import Box


def label_files(source: SourceIndex) -> list[File]:
    return [file for file in source.offered(".xml") if has_root(file, "annotations")]


def read(source: SourceIndex, files: list[File]) -> Dataset:
    dataset = Dataset("cvat", class_file=files[0].name)
    for file in files:
        with dataset.faults_at(file):
            root = parse_xml(file)
            for label in root.iterfind("meta/*/labels/label"):
                if label.findtext("type") != "tag" and not label.findtext("parent"):
                    name = class_name(label.findtext("name"))
                    dataset.classes.setdefault(name, len(dataset.classes) + 1)
            for entry in _frames(root) if root.findall("track") else root.iterfind("image"):
                entry.set("subset", entry.get("subset") or root.findtext("meta/*/subset", ""))
                with dataset.faults_at(f"{file}: {entry.get('name')}"):
                    _read_image(entry, file, source, dataset)
    return dataset


def _read_image(entry: Element, file: File, source: SourceIndex, dataset: Dataset) -> None:
    written = entry.attrib["name"]
    split = split_named(entry.get("subset", "")) or source.split_of_list(file)
    if not (image := source.image_named(f"{entry.get('subset', '')}/{written}", file, split)):
        dataset.note_missing(written, file.name)
        return
    boxes = [(shape, _box(shape)) for shape in entry if shape.tag != "tag"]
    dataset.note_shapes(image.name, (shape.tag for shape, box in boxes if not box))
    labels = tuple(
        Label(class_name(shape.get("label")), box, _is_crowd(shape)) for shape, box in boxes if box
    )
    size = declared_size(entry.get("width"), entry.get("height"))
    split = split or source.split(image)
    dataset.records.append(Record(image.name, image.read, labels, file.name, split, size))


def _frames(root: Element) -> Iterator[Element]:
    """Yield a video's tracks regrouped by frame, as CVAT would export them for images."""
    if root.find("meta/project") is not None:
        raise ValueError("holds the tracks of several videos; export it as `CVAT for images`")
    shapes = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            shape.set("label", track.get("label", ""))
            if not is_set(shape.get("outside")):
                shapes[round(parse_number(shape.get("frame"), "frame"))].append(shape)
    size = {side: root.findtext(f".//original_size/{side}", "") for side in ("width", "height")}
    for frame in sorted(shapes):
        image = Element("image", size, name=f"frame_{frame:06}")
        image.extend(shapes[frame])
        yield image


def _box(shape: Element) -> Box | None:
    """Return the upright box around a shape, or None for a shape with no area."""

    def values(*names: str) -> Iterator[float]:
        return (parse_number(shape.get(name), name) for name in names)

    degrees = parse_number(shape.get("rotation", 0), "rotation")
    match shape.tag:
        case "box":
            x1, y1, x2, y2 = values("xtl", "ytl", "xbr", "ybr")
            return parsing.rotated_box_bounds((x1, y1, x2, y2), degrees)
        case "ellipse":
            x, y, across, down = values("cx", "cy", "rx", "ry")
            return parsing.ellipse_bounds((x, y), (across, down), degrees)
        case "mask":
            x, y, width, height = values("left", "top", "width", "height")
            return x, y, x + width, y + height
        case "polygon":
            return parsing.enclosing_box(
                point.split(",") for point in shape.attrib["points"].split(";")
            )
    return None


def _is_crowd(shape: Element) -> bool:
    flags = {flag.get("name", "").lower(): flag.text for flag in shape.iterfind("attribute")}
    return any(is_set(flags.get(name)) for name in parsing.CROWD_FLAGS)
