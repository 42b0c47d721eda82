import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from support import audit, coco_document, easy_dataset, ingest, picture, write
from writers import add_image, boxes_of, found, scene, splits_of

from yoloforge.data import shard_writer
from yoloforge.data.images import decode
from yoloforge.data.shards import Split
from yoloforge.data.source.split_names import split_named
from yoloforge.errors import DatasetError
from yoloforge.structures.window import Window
from yoloforge.training.loader.cached_dataset import CachedDataset
from yoloforge.utils import parallel


def one_image(folder, declared, boxes, stored=(200, 100), orientation=1):
    """Write the same image in each split, with a white patch at (10, 20, 50, 60) as stored."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    for split in ("train", "val", "test"):
        picture(
            folder / f"{split}.jpg", stored, [("white", (10, 20, 50, 60))], exif=exif, quality=95
        )
        annotations = [(1, 1, (x1, y1, x2 - x1, y2 - y1), 0) for x1, y1, x2, y2 in boxes]
        document = coco_document([(1, f"{split}.jpg", declared)], annotations, {1: "patch"})
        write(folder / f"{split}.json", document)
    return folder


def train_image(result):
    (image,) = result.splits["train"]
    kinds = [finding.kind for finding in result.findings if finding.file == "train.jpg"]
    return image.size, [label.box for label in image.labels], kinds


def bright_box(image):
    return image.convert("L").point(lambda value: 255 * (value > 160)).getbbox()


@pytest.mark.parametrize(
    ("declared", "box"), [((200, 100), (10, 20, 50, 60)), ((100, 200), (40, 10, 80, 50))]
)
def test_boxes_fit_an_exif_rotated_image_whichever_way_up_it_was_labelled(tmp_path, declared, box):
    source = one_image(tmp_path / "source", declared, [box], orientation=6)
    assert train_image(audit(source))[:2] == ((100, 200), [(40, 10, 80, 50)])
    split = Split(ingest(source, tmp_path / "dataset"), "train")
    assert bright_box(split.image(0)) == (40, 10, 80, 50)
    decoded = CachedDataset.of(split, 96, tmp_path)
    assert bright_box(Image.fromarray(decoded.read([0])[0].numpy())) == pytest.approx(
        decoded.labels.boxes[0].tolist(), abs=1
    )


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_rotated_boxes_agree_with_pillow(tmp_path, orientation):
    one_image(tmp_path, (200, 100), [(10, 20, 50, 60)], orientation=orientation)
    with Image.open(tmp_path / "train.jpg") as stored:
        wanted = bright_box(ImageOps.exif_transpose(stored))
    assert train_image(audit(tmp_path))[1:] == ([wanted], ["rotated_labels"])


@pytest.mark.parametrize(("stored", "orientation"), [((100, 100), 6), ((200, 100), 3)])
def test_a_rotation_that_the_size_cannot_settle_is_reported(tmp_path, stored, orientation):
    one_image(tmp_path, stored, [(10, 20, 50, 60)], stored, orientation)
    assert train_image(audit(tmp_path))[1:] == ([(10, 20, 50, 60)], ["ambiguous_rotation"])


def test_boxes_follow_an_image_that_was_resized(tmp_path):
    one_image(tmp_path, (400, 200), [(20, 40, 100, 120)])
    assert train_image(audit(tmp_path))[1:] == ([(10, 20, 50, 60)], ["resized_image"])
    with pytest.raises(DatasetError, match="is 200x100, but its labels say 300x300"):
        audit(one_image(tmp_path, (300, 300), [(20, 40, 100, 120)]))


def test_harmless_box_faults_are_repaired_and_counted(tmp_path):
    boxes = [
        (1, 2, 9, 9),
        (1, 2, 9, 9),
        (30, 30, 20, 40),
        (190, 0, 230, 9),
        (-2, 20, 9, 30),
        (5, 5, 5, 9),
        (300, 0, 310, 9),
    ]
    _, kept, kinds = train_image(audit(one_image(tmp_path, (200, 100), boxes)))
    assert kept == [(1, 2, 9, 9), (20, 30, 30, 40), (190, 0, 200, 9), (0, 20, 9, 30)]
    assert kinds == [
        "inverted_box",
        "outside_box",
        "clipped_box",
        "empty_box",
        "empty_box",
        "repeated_box",
    ]


def test_a_box_with_two_classes_and_one_too_small_are_kept_and_reported(tmp_path):
    rows = "0 .5 .5 .4 .4\n1 .502 .5 .4 .4\n1 .52 .5 .4 .4\n0 .1 .1 .01 .2"
    add_image(tmp_path, "a.png", scene(0), rows)
    result = audit(tmp_path)
    assert len(boxes_of(result)) == 4
    assert [finding.box for finding in found(result, "two_classes")] == [(48, 36, 112, 84)]
    assert [len(found(result.at(side), "small_box")) for side in (384, 416)] == [1, 0]


@pytest.mark.parametrize(("x2", "cause"), [(400, "overhangs"), (5, "corners swapped")])
def test_a_box_fault_that_is_the_rule_is_a_misreading(tmp_path, x2, cause):
    with pytest.raises(DatasetError, match=rf"{cause}.*order and the units"):
        audit(one_image(tmp_path, (200, 100), [(20 + n, 5, x2, 50) for n in range(6)]))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, ".png") for mode in ("1", "L", "LA", "P", "RGBA", "I;16")),
        *((mode, ".tif") for mode in ("CMYK", "I;16B", "F", "YCbCr")),
        *(("CMYK", ".jpg"), ("L", ".jfif"), ("RGBA", ".webp"), ("RGB", ".avif"), ("P", ".bmp")),
    ],
)
def test_every_kind_of_image_is_read_as_it_is_displayed(tmp_path, mode, suffix):
    has_exif = suffix != ".bmp"
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = Image.new("L", (200, 100))
    stored.paste(255, (10, 20, 50, 60))
    if mode.startswith("I"):
        stored = Image.fromarray(
            (np.asarray(stored, "u2") * 200).astype(">u2" if "B" in mode else "<u2")
        )
    stored.convert(mode).save(tmp_path / f"a{suffix}", exif=exif)
    images = [(1, f"a{suffix}", (200, 100))]
    boxes = [(1, 1, (10, 20, 40, 40), 0)]
    source = write(tmp_path / "a.json", coco_document(images, boxes, {1: "patch"}))
    split = Split(ingest(source, tmp_path / "dataset"), "train")
    image = split.image(0)
    wanted = (40, 10, 80, 50) if has_exif else (10, 20, 50, 60)
    assert (image.mode, image.size) == ("RGB", split.size(0))
    assert bright_box(image) == wanted == split.labels[0][0].box


def test_what_is_transparent_shows_as_grey():
    encoded = io.BytesIO()
    pixels = [[(0, 0, 0, 0), (0, 0, 0, 255), (255, 255, 255, 0)]]
    Image.fromarray(np.array(pixels, np.uint8)).save(encoded, "PNG")
    assert np.asarray(decode(encoded.getvalue()))[0, :, 0].tolist() == [114, 0, 114]


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("keep", [0, 0.7])
def test_a_corrupt_image_is_named_and_left_out(tmp_path, suffix, keep):
    easy_dataset(tmp_path, {"train": 4, "val": 1, "test": 1})
    (tmp_path / "images/train/train1.png").unlink()
    path = picture(tmp_path / f"images/train/train1{suffix}", (300, 300))
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    result = audit(tmp_path)
    (finding,) = result.findings
    assert (finding.kind, finding.file) == ("unreadable_image", f"images/train/train1{suffix}")
    assert ("corrupt" if keep else "not an image") in finding.message
    assert len(result.splits["train"]) == 3


@pytest.mark.parametrize(
    ("kind", "white"), [("uint16", 65535), ("uint16", 4095), ("int32", 65535), ("float32", 1)]
)
def test_deep_images_are_scaled_not_clipped(kind, white):
    encoded = io.BytesIO()
    Image.fromarray((np.array([[0, 0.2, 0.8]]) * white).astype(kind)).save(encoded, "TIFF")
    assert np.asarray(decode(encoded.getvalue()))[0, :, 0].tolist() == [0, 51, 204]


@pytest.mark.parametrize("size", [(1280, 720), (333, 500), (17, 900), (1, 3000), (20, 10)])
def test_letterboxing_maps_boxes_there_and_back(size):
    frame = Window.square(size, 96)
    whole = np.array([[0, 0, *size]], np.float32)
    assert (
        bright_box(Image.fromarray(frame.pixels(Image.new("RGB", size, "white"))))
        == frame.input_box
    )
    assert np.allclose(frame.to_input(whole), frame.input_box)
    assert np.allclose(frame.to_image(frame.to_input(whole / 3)), whole / 3, atol=1e-3)


def test_a_given_split_is_kept_and_the_missing_one_comes_from_train(tmp_path):
    splits = splits_of(audit(easy_dataset(tmp_path, {"train": 60, "valid": 10})))
    assert {file for file, split in splits.items() if split == "val"} == {
        f for f in splits if "valid" in f
    }
    assert "test" in splits.values()


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("Valid", "val"),
        ("instances_val2017", "val"),
        ("test-dev2017", "test"),
        ("train_images", "train"),
        ("test_tubes", None),
        ("interval", None),
    ],
)
def test_a_split_is_recognised_by_its_name(name, split):
    assert split_named(name) == split


@pytest.mark.parametrize("in_processes", [False, True])
def test_shards_hold_the_original_images(tmp_path, monkeypatch, in_processes):
    monkeypatch.setattr(parallel, "_WORTH_PROCESSES", 0 if in_processes else 99)
    monkeypatch.setattr(shard_writer, "_SHARD_BYTES", 20_000)
    source = easy_dataset(tmp_path / "source", {"train": 7, "val": 1, "test": 1})
    dataset = ingest(shutil.make_archive(source, "zip", source), tmp_path / "dataset")
    originals = [decode(path.read_bytes()) for path in sorted(source.glob("images/train/*"))]
    shutil.rmtree(source)
    assert len(list((dataset / "train").iterdir())) > 1
    assert [Split(dataset, "train").image(index) for index in range(7)] == originals
    assert len(COCO(dataset / "train.json").anns) == 14


def test_no_edit_of_a_test_label_changes_train_or_val(tmp_path):
    source = tmp_path / "source"
    for split in ("train", "val", "test"):
        picture(source / split / "a.png", seed=len(split))

    def ingested(test_class):
        for split, name in (("train", "dog"), ("val", "dog"), ("test", test_class)):
            corners = "<xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>"
            box = f"<object><name>{name}</name><bndbox>{corners}</bndbox></object>"
            write(source / split / "a.xml", f"<annotation>{box}</annotation>")
        dataset = ingest(source, tmp_path / test_class)
        return [Split(dataset, split).digest for split in ("train", "val", "test")]

    before = ingested("dog")
    after = ingested("ant")
    assert before[:2] == after[:2] and before[2] != after[2]


def test_a_split_in_a_newer_format_is_refused(tmp_path):
    write(tmp_path / "train.json", {"info": {"yoloforge_format": 2}})
    with pytest.raises(DatasetError, match=r"train\.json: has format 2.*upgrade yoloforge"):
        len(Split(tmp_path, "train"))
