"""Random datasets, written in each format and in each way of saving it, and read back."""

import csv
import re
import shutil

import pytest
from support import audit, write
from writers import WRITERS, contents, kinds, random_images, write_csv, write_voc, write_yolo

from yoloforge.errors import DatasetError


def wanted(images):
    return {key: sorted(boxes) for key, (_, boxes) in images.items()}


def texts(folder):
    return [path for path in folder.rglob("*.*") if path.is_file() and path.suffix != ".png"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("writer", WRITERS)
def test_random_datasets_are_read_back(tmp_path, writer, seed):
    images = random_images(seed)
    writer(tmp_path, images)
    result = audit(tmp_path)
    assert result.format == WRITERS[writer] and contents(result) == wanted(images)
    assert set(kinds(result)) <= {"empty_label_file"}


@pytest.mark.parametrize("top", [".", "my data"])
@pytest.mark.parametrize("writer", WRITERS)
def test_an_archive_reads_as_its_folder_does(tmp_path, writer, top):
    folder = tmp_path / "my data"
    writer(folder, random_images(3))
    archive = shutil.make_archive(tmp_path / "data", "zip", folder if top == "." else tmp_path, top)
    assert audit(archive).summary() == audit(folder).summary()
    assert contents(audit(archive)) == contents(audit(folder))


@pytest.mark.parametrize(
    ("line_end", "encoding"),
    [("\r\n", "utf-8-sig"), ("\r", "utf-8"), (" \n\n", "utf-8"), ("\r\n", "utf-16")],
)
@pytest.mark.parametrize("writer", WRITERS)
def test_any_line_ends_and_byte_order_marks_are_read(tmp_path, writer, line_end, encoding):
    images = random_images(4)
    writer(tmp_path, images)
    for path in texts(tmp_path):
        path.write_text("\n" + path.read_text("utf-8"), encoding, newline="")
        path.write_bytes(path.read_text(encoding).replace("\n", line_end).encode(encoding))
    assert contents(audit(tmp_path)) == wanted(images)


@pytest.mark.parametrize("writer", WRITERS)
def test_files_and_folders_are_found_in_another_case(tmp_path, writer):
    images = random_images(5)
    writer(tmp_path, images)
    for path in sorted(tmp_path.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))
    assert contents(audit(tmp_path)) == {(s, f.upper()): x for (s, f), x in wanted(images).items()}


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("separator", ",;\t")
def test_tables_are_read_as_spreadsheets_save_them(tmp_path, separator, mark, quoting):
    images = random_images(6)
    write_csv(tmp_path, images, mark, delimiter=separator, quoting=quoting)
    for path in texts(tmp_path):
        header, *rows = path.read_text("utf-8").splitlines()
        title = f"sep={separator}\nLabels, March; by hand"
        empty = separator * 7
        lines = [title, empty, header.title().replace("min", " Min"), rows[0], empty, *rows[1:]]
        path.write_text(f"{separator}\n".join([*lines, empty]), "utf-8")
    result = audit(tmp_path)
    assert contents(result) == wanted(images) and kinds(result) == []


def test_xml_is_read_with_decimal_commas_and_capitals(tmp_path):
    images = random_images(7)
    write_voc(tmp_path, images)
    for path in tmp_path.rglob("*.xml"):
        text = re.sub(r"(\d)\.(\d+<)", r"\1,\2", path.read_text())
        path.write_text(re.sub(r"</?\w+>", lambda tag: tag[0].upper(), text))
    assert contents(audit(tmp_path)) == wanted(images)


def test_text_in_an_unknown_encoding_is_refused_by_name(tmp_path):
    write_csv(tmp_path, random_images(0))
    path = tmp_path / "train_labels.csv"
    path.write_bytes(path.read_text("utf-8").encode("cp1252") + b"h\xe9ron")
    with pytest.raises(DatasetError, match=r"train_labels\.csv: not UTF-8 text; save it again"):
        audit(tmp_path)


def test_two_formats_are_read_if_they_agree_and_refused_if_not(tmp_path):
    images = random_images(8)
    write_yolo(tmp_path, images)
    write_csv(tmp_path, images)
    shutil.rmtree(tmp_path / "images")
    result = audit(tmp_path)
    assert contents(result) == wanted(images) and "other_format" in kinds(result)

    write(tmp_path / "train/labels/photo 0.v2.txt", "0 0.5 0.5 1 1")
    with pytest.raises(DatasetError, match=r"yolo and csv.*data\.format.*label file.*photo 0"):
        audit(tmp_path)
    assert contents(audit(tmp_path, format="csv")) == wanted(images)
    assert contents(audit(tmp_path / "data.yaml")) != wanted(images)
