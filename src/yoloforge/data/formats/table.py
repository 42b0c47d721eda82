"""CSV: a row for each box, under a header, as in TensorFlow's tutorials and Open Images."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from yoloforge.data.formats.columns import BoxLayout, Columns, box_columns
from yoloforge.data.formats.parsing import MAX_FRACTION, declared_size, is_set, parse_number
from yoloforge.data.records import Dataset, Label, Record, class_name
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex
from yoloforge.data.source.split_names import split_named
from yoloforge.structures.box_formats import Box, Size

SUFFIXES = (".csv", ".tsv")
NEEDS = "give it a header such as `filename,class,xmin,ymin,xmax,ymax`"

Cells = list[str]
"""One row of a table."""
ImageKey = tuple[File, str | None]
"""An image and its split."""

_HEAD_BYTES = 16_384
_LIKE_THOUSANDS = re.compile(r"[1-9]\d?[.,]\d{3}")


def label_files(source: SourceIndex) -> list[File]:
    return [file for file in source.offered(*SUFFIXES) if _separator(file)]


def _separator(file: File) -> str | None:
    """Return the separator that makes a header of some line. Titles may stand above that line."""
    lines = file.sniff(_HEAD_BYTES).splitlines()
    return next((s for line in lines for s in ",;\t|" if box_columns(line.split(s))), None)


def _rows(file: File, separator: str) -> Iterator[tuple[int, Cells]]:
    """Yield the rows that are not empty, with their line numbers."""
    text = io.StringIO(file.text(), newline=None)
    rows = csv.reader(text, delimiter=separator, skipinitialspace=True)
    try:
        for row in rows:
            if any(cells := [cell.strip() for cell in row]):
                yield rows.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {rows.line_num}: {error}; check its quotes") from None


def read(source: SourceIndex, files: list[File]) -> Dataset:
    dataset = Dataset("csv")
    descriptions = _descriptions(source)
    for file in files:
        with dataset.faults_at(file):
            _read_table(file, descriptions, source, dataset)
    return dataset


def _descriptions(source: SourceIndex) -> dict[str, str]:
    """Return the class name of each Open Images code, such as /m/01g317."""
    files = [f for f in source.with_suffix(".csv") if re.search("class-desc|^classes$", f.stem)]
    rows = (row for file in files for _, row in _rows(file, ","))
    return {row[0]: row[1] for row in rows if len(row) == 2 and row[0].startswith("/")}


def _read_table(
    file: File, descriptions: dict[str, str], source: SourceIndex, dataset: Dataset
) -> None:
    separator = _separator(file) or ","
    rows = _rows(file, separator)
    header = next((row for _, row in rows if box_columns(row)), [])
    columns = Columns.of(header)
    by_image = _by_image(rows, header, columns, file, source, dataset)
    if columns.name is None:
        dataset.note("class_column", file.name, "has no class column; every box is an 'object'")
    elif not re.search("(?i)class|label", chosen := header[columns.name]):
        dataset.note("class_column", file.name, f"the classes are read from the column {chosen!r}")

    numeric = (*columns.box, *columns.image_size)
    cells = {row[c] for image_rows in by_image.values() for _, row in image_rows for c in numeric}
    parse = _number_parser(cells, separator)
    entries: dict[ImageKey, list[tuple[Label, Size | None]]] = {key: [] for key in by_image}
    for key, image_rows in by_image.items():
        for line, row in image_rows:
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
    rows: Iterator[tuple[int, Cells]],
    header: Cells,
    columns: Columns,
    file: File,
    source: SourceIndex,
    dataset: Dataset,
) -> dict[ImageKey, list[tuple[int, Cells]]]:
    """Group the numbered rows by image and split, and record a fault for each that is unusable."""
    by_name = defaultdict(list)
    file_split = source.split_of_list(file)
    for line, row in rows:
        row += [""] * (len(header) - len(row))
        written = "" if columns.split is None else row[columns.split]
        split = split_named(written) or file_split
        if row == header:  # the header of another table, pasted below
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

    by_image: dict[ImageKey, list[tuple[int, Cells]]] = defaultdict(list)
    for (name, split), image_rows in by_name.items():
        if image := source.image_named(name, file, split):
            by_image[image, split or source.split(image)] += image_rows
        else:
            dataset.note_missing(name, file.name)
    return by_image


def _number_parser(cells: set[str], separator: str) -> Callable[[str, str], float]:
    """Return a parser that tells decimal marks from thousands marks by the table's other cells.

    Beside 2,5 the cell 1,234 is a fraction. Beside 2.5 it is thousands. Beside 25 it is an error.
    """
    unambiguous = [cell for cell in cells if not _LIKE_THOUSANDS.fullmatch(cell)]
    marks = {found[0] for cell in unambiguous if (found := re.search(r"[.,](?=[^.,]*$)", cell))}
    has_pixels = any(cell.isdecimal() and int(cell) > 1 for cell in unambiguous)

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
        return parse_number(cell, column)

    return parse


def _records(
    entries: dict[ImageKey, list[tuple[Label, Size | None]]], layout: BoxLayout, file: File
) -> Iterator[Record]:
    """Yield a record for each image, deciding once for the whole table what its numbers mean."""
    rows = [(label.box, size) for image_rows in entries.values() for label, size in image_rows]
    relative = all(max(values) <= MAX_FRACTION for values, _ in rows)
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
    for (image, split), image_rows in entries.items():
        sizes = set() if sizes_are_boxes else {size for _, size in image_rows if size}
        if len(sizes) > 1:
            raise ValueError(f"its rows give {image.name!r} more than one width and height")
        labels = tuple(label._replace(box=_corners(label.box, layout)) for label, _ in image_rows)
        size = min(sizes, default=None)
        yield Record(image.name, image.read, labels, file.name, split, size, relative)


def _corners(values: Box, layout: BoxLayout) -> Box:
    x, y, width, height = values
    if layout == "centre and size":
        x, y = x - width / 2, y - height / 2
    return values if layout == "corners" else (x, y, x + width, y + height)
