"""Files that would cost too much to read, or reach where they should not."""

import struct
import zipfile
import zlib

import pytest
from support import audit, easy_dataset, picture, write
from writers import counts, found

from yoloforge.data.source import files
from yoloforge.errors import DatasetError


def archive(folder, members):
    with zipfile.ZipFile(folder / "data.zip", "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return folder / "data.zip"


@pytest.mark.parametrize("name", ["../a.txt", "b/../../a.txt", "..\\a.txt", "/a.txt", "C:\\a.txt"])
def test_a_path_that_leads_outside_an_archive_is_refused(tmp_path, name):
    with pytest.raises(DatasetError, match=r"a\.txt' leads outside the archive"):
        audit(archive(tmp_path, {"classes.txt": "cat", name: "0 0.5 0.5 0.5 0.5"}))
    assert [path.name for path in tmp_path.iterdir()] == ["data.zip"]


def test_an_archive_that_expands_too_far_or_is_cut_short_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_HARMLESS_BYTES", 10**6)
    path = archive(tmp_path, {"a.txt": bytes(2 * 10**6)})
    with pytest.raises(DatasetError, match="over 100 times its size"):
        audit(path)
    (tmp_path / "cut.zip").write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DatasetError, match="not a whole zip archive"):
        audit(tmp_path / "cut.zip")


@pytest.mark.parametrize("root", ["annotation", "annotations"])
@pytest.mark.parametrize("padding", [0, 9000])
def test_xml_that_declares_entities_is_refused(tmp_path, root, padding):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    doctype = f'<!DOCTYPE a [<!ENTITY e0 "ha">{" " * padding}{entities}]>'
    picture(tmp_path / "a.png")
    write(tmp_path / "a.xml", f"{doctype}<{root}>&e12;</{root}>")
    with pytest.raises(DatasetError, match=r"a\.xml: declares XML entities"):
        audit(tmp_path)


def test_json_that_is_nested_too_deeply_is_refused(tmp_path):
    write(tmp_path / "a.json", '{"images": [], "annotations": ' + "[" * 10**6)
    with pytest.raises(DatasetError, match=r"a\.json: not valid JSON"):
        audit(tmp_path)


def test_an_image_past_the_pixel_limit_is_refused_by_its_header(tmp_path):
    path = easy_dataset(tmp_path, {"train": 3, "val": 1, "test": 1}) / "images/train/train0.png"
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 14_000, 14_000) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    result = audit(tmp_path)
    (finding,) = found(result, "unreadable_image")
    assert "over the limit of 178 million pixels" in finding.message and counts(result)[0] == (2, 4)
