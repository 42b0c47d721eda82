"""CSV: a row for each box, under a header, as in TensorFlow's tutorials and Open Images."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from yoloforge.data.formats.columns import Columns, Layout, box_columns
from yoloforge.data.formats.parsing import MOST_FRACTION, declared_size, is_set, number
from yoloforge.data.records import Dataset, Label, Record, class_name
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex
from yoloforge.data.source.split_names import split_named
from yoloforge.structures.box_formats import Box, Size

SUFFIXES = (".csv", ".tsv")
NEEDS = "give it a header such as `filename,class,xmin,ymin,xmax,ymax`"

Row = list[str]
Key = tuple[File, str | None]
"""An image and its split."""

_HEAD_BYTES = 16_384
_LIKE_THOUSANDS = re.compile(r"[1-9]\d?[.,]\d{3}")


def label_files(folder: SourceIndex) -> list[File]:
    return [file for file in folder.offered(*SUFFIXES) if _separator(file)]


def _separator(file: File) -> str | None:
    """The one that makes a header of some line. Titles and notes may stand above that."""
    lines = file.sniff(_HEAD_BYTES).splitlines()
    return next((s for line in lines for s in ",;\t|" if box_columns(line.split(s))), None)


def _rows(file: File, separator: str) -> Iterator[tuple[int, Row]]:
    """Those that are not empty, with their line numbers."""
    text = io.StringIO(file.text(), newline=None)
    rows = csv.reader(text, delimiter=separator, skipinitialspace=True)
    try:
        for row in rows:
            if any(cells := [cell.strip() for cell in row]):
                yield rows.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {rows.line_num}: {error}; check its quotes") from None


def read(folder: SourceIndex, files: list[File]) -> Dataset:
    dataset, descriptions = Dataset("csv"), _descriptions(folder)
    for file in files:
        with dataset.faults_at(file):
            _read_table(file, descriptions, folder, dataset)
    return dataset


def _descriptions(folder: SourceIndex) -> dict[str, str]:
    """Open Images has codes such as /m/01g317 in its rows, and their names in another file."""
    files = [f for f in folder.with_suffix(".csv") if re.search("class-desc|^classes$", f.stem)]
    rows = (row for file in files for _, row in _rows(file, ","))
    return {row[0]: row[1] for row in rows if len(row) == 2 and row[0].startswith("/")}


def _read_table(
    file: File, descriptions: dict[str, str], folder: SourceIndex, dataset: Dataset
) -> None:
    separator = _separator(file) or ","
    rows = _rows(file, separator)
    header = next((row for _, row in rows if box_columns(row)), [])
    columns = Columns.of(header)
    by_image = _by_image(rows, header, columns, file, folder, dataset)
    if columns.name is None:
        dataset.note("class_column", file.name, "has no class column; every box is an 'object'")
    elif not re.search("(?i)class|label", chosen := header[columns.name]):
        dataset.note("class_column", file.name, f"the classes are read from the column {chosen!r}")

    numeric = (*columns.box, *columns.image_size)
    cells = {row[c] for own in by_image.values() for _, row in own for c in numeric}
    parse = _number_parser(cells, separator)
    entries: dict[Key, list[tuple[Label, Size | None]]] = {key: [] for key in by_image}
    for key, own in by_image.items():
        for line, row in own:
            if any(row[column] for column in columns.box):  # else an image with no objects
                with dataset.faults_at(f"{file}:{line}"):
                    a, b, c, d = (parse(row[column], header[column]) for column in columns.box)
                    sides = [row[k] and parse(row[k], header[k]) for k in columns.image_size]
                    name = "object" if columns.name is None else row[columns.name]
                    crowd = columns.crowd is not None and is_set(row[columns.crowd])
                    label = Label(class_name(descriptions.get(name, name)), (a, b, c, d), crowd)
                    entries[key].append((label, declared_size(*sides) if sides[1:] else None))
    dataset.records += _records(entries, columns.layout, file)


def _by_image(
    rows: Iterator[tuple[int, Row]],
    header: Row,
    columns: Columns,
    file: File,
    folder: SourceIndex,
    dataset: Dataset,
) -> dict[Key, list[tuple[int, Row]]]:
    by_name, own_split = defaultdict(list), folder.split_of_list(file)
    for line, row in rows:
        row += [""] * (len(header) - len(row))
        written = "" if columns.split is None else row[columns.split]
        split = split_named(written) or own_split
        if row == header:  # of another table, pasted below
            continue
        if any(row[len(header) :]):
            cause = "has more cells than the header; put quotes around values with a separator"
            dataset.fault(f"{file}:{line}", cause)
        elif not row[columns.image]:
            if any(re.search(r"\d", row[column]) for column in columns.box):
                dataset.fault(f"{file}:{line}", "names no image; fill that cell in, or remove it")
        elif not split_named(written) and written.lower() not in ("", "default", "unassigned"):
            dataset.fault(f"{file}:{line}", f"the split is {written!r}; write train, val or test")
        else:
            by_name[row[columns.image], split].append((line, row))

    by_image: dict[Key, list[tuple[int, Row]]] = defaultdict(list)
    for (name, split), own in by_name.items():
        if image := folder.image_named(name, file, split):
            by_image[image, split or folder.split(image)] += own
        else:
            dataset.note_missing(name, file.name)
    return by_image


def _number_parser(cells: set[str], separator: str) -> Callable[[str, str], float]:
    """Beside 2,5 the cell 1,234 is a fraction. Beside 2.5 it is thousands. Beside 25, who knows."""
    sure = [cell for cell in cells if not _LIKE_THOUSANDS.fullmatch(cell)]
    marks = {found[0] for cell in sure if (found := re.search(r"[.,](?=[^.,]*$)", cell))}
    has_pixels = any(cell.isdecimal() and int(cell) > 1 for cell in sure)

    def parse(cell: str, column: str) -> float:
        if "." in cell and "," in cell:
            cell = cell.replace(min(".,", key=cell.index), "")
        elif _LIKE_THOUSANDS.fullmatch(cell) and (mark := cell[-4]) not in marks:
            if marks:
                cell = cell.replace(mark, "")
            elif has_pixels and (mark, separator) != (".", ","):
                raise ValueError(
                    f"{column} is {cell!r}, which could be a fraction or thousands; "
                    "save the numbers without a thousands separator, or all with decimals"
                )
        return number(cell, column)

    return parse


def _records(
    entries: dict[Key, list[tuple[Label, Size | None]]], layout: Layout, file: File
) -> Iterator[Record]:
    """What the numbers mean is settled for the whole table."""
    rows = [(label.box, size) for own in entries.values() for label, size in own]
    relative = all(max(values) <= MOST_FRACTION for values, _ in rows)
    if layout == "point and size":
        if not any(x < 0.45 * w or y < 0.45 * h for (x, y, w, h), _ in rows):
            raise ValueError(
                "x and y could be a box's corner or its centre; "
                "call them `xmin` and `ymin`, or `x_center` and `y_center`"
            )
        layout = "corner and size"  # around a centre, a box would leave its image
    # Beside the corners, `width` and `height` are the image's, unless they are always the box's.
    sizes_are_boxes = all(
        size and abs(c - a - size[0]) <= 1.5 and abs(d - b - size[1]) <= 1.5
        for (a, b, c, d), size in rows
    )
    for (image, split), own in entries.items():
        sizes = set() if sizes_are_boxes else {size for _, size in own if size}
        if len(sizes) > 1:
            raise ValueError(f"its rows give {image.name!r} more than one width and height")
        labels = tuple(label._replace(box=_corners(label.box, layout)) for label, _ in own)
        size = min(sizes, default=None)
        yield Record(image.name, image.read, labels, file.name, split, size, relative)


def _corners(values: Box, layout: Layout) -> Box:
    x, y, width, height = values
    if layout == "centre and size":
        x, y = x - width / 2, y - height / 2
    return values if layout == "corners" else (x, y, x + width, y + height)
