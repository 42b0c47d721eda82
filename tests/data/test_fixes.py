import shutil

import pytest
from support import audit, easy_dataset, ingest, write
from writers import SPLITS, add_image, contents, found, random_images, scene, splits_of, write_voc

from yoloforge.data.fixes import Fix, edit_fixes, read_fixes
from yoloforge.data.label_export import export_dataset
from yoloforge.data.records import Label
from yoloforge.data.shard_writer import coco_labels
from yoloforge.data.shards import Split
from yoloforge.errors import DatasetError

CAT = Label("cat", (48, 36, 112, 84))
DOG = Label("dog", (1, 2, 30, 40))


@pytest.fixture
def source(tmp_path):
    for seed, split in enumerate(["train"] * 4 + ["val", "test"]):
        add_image(tmp_path, f"{split}/{seed}.png", scene(seed))
    return tmp_path


def fixes_for(source, *changes):
    hashes = {i.file: i.sha256[:12] for images in audit(source).splits.values() for i in images}
    return [Fix(file, hashes[file], *labels) for file, *labels in changes]


def test_fixes_are_applied_in_order_and_survive_new_and_renamed_images(source):
    fixes = fixes_for(
        source,
        ("train/0.png", CAT, CAT._replace(name="dog")),
        ("train/0.png", CAT._replace(name="dog"), DOG),
        ("train/1.png", CAT, None),
        ("train/2.png",),
        ("val/4.png", None, DOG),
    )
    add_image(source, "train/new.png", scene(9))
    for suffix in (".png", ".txt"):
        (source / f"train/1{suffix}").rename(source / f"train/renamed{suffix}")
    result = audit(source, fixes=fixes)
    assert {file: [name for name, _ in boxes] for (_, file), boxes in contents(result).items()} == {
        **{name: ["cat"] for name in ("3.png", "new.png", "5.png")},
        "0.png": ["dog"],
        "renamed.png": [],
        "4.png": ["cat", "dog"],
    }
    assert not found(result, "stale_fix") and len(found(result, "fixed_label")) == 4
    assert [coco_labels(result, split)["info"].get("fixes") for split in SPLITS] == [4, 1, None]


def test_a_fix_that_no_longer_matches_is_reported_and_changes_nothing(source):
    fixes = fixes_for(
        source, *((f"train/{n}.png", CAT, DOG) for n in range(3)), ("train/3.png", None, CAT)
    )
    write(source / "train/0.txt", "0 0.4 0.5 0.4 0.4")
    scene(99).save(source / "train/1.png")
    (source / "train/2.png").unlink()
    result = audit(source, fixes=fixes)
    assert contents(result) == contents(audit(source))
    reasons = ["is not there", "the image has changed", "no such image", "is there already"]
    for finding, reason in zip(found(result, "stale_fix"), reasons, strict=True):
        assert reason in finding.message


@pytest.mark.parametrize("spelling", ["cat", "Cat"])
def test_a_fix_follows_a_class_that_is_renamed_later(source, spelling):
    fixes = fixes_for(source, ("val/4.png", CAT._replace(name=spelling), DOG))
    result = audit(source, classes={"cat": "lynx"}, fixes=fixes)
    assert contents(result)["val", "4.png"] == [DOG[:2]]


def test_dropping_an_image_moves_no_other(tmp_path):
    before = splits_of(audit(easy_dataset(tmp_path, {"all": 12})))
    file = next(file for file, split in before.items() if split == "val")
    del before[file]
    assert splits_of(audit(tmp_path, fixes=[Fix(f"images/all/{file}")])) == before


def test_the_file_keeps_any_name_and_takes_hand_written_lines(tmp_path):
    odd = Label('no: "=1+1" #é', (0.5, 1.0, 2.0, 3.0))
    fixes = [Fix("a, b: [c].jpg", "000012e45678", odd, DOG), Fix("null", "123456789012")]
    path = tmp_path / "fixes.yaml"
    edit_fixes(path, fixes)
    assert read_fixes(path) == fixes
    path.write_text(path.read_text() + "\r\n  - image: b.jpg\r\n    now: [dog, 1, 2, 30, 40]\r\n")
    assert read_fixes(path) == [*fixes, Fix("b.jpg", now=DOG)]


@pytest.mark.parametrize("entries", ["", " []", "\n- image: b.jpg  # blurred\n  drop: true"])
def test_an_edit_of_the_file_keeps_what_its_owner_wrote(tmp_path, entries):
    path = write(tmp_path / "fixes.yaml", f"# Mine\nyoloforge_fixes: 1\nfixes:{entries}\n")
    before = read_fixes(path)
    first = Fix("1.jpg", now=CAT)
    second = Fix("2.jpg", was=DOG)
    edit_fixes(path, [first, second])
    edit_fixes(path, [], [first])
    assert read_fixes(path) == [*before, second]
    text = path.read_text()
    assert text.startswith("# Mine") and text.endswith(f"\n  - {second.line()}\n")
    assert ("# blurred" in text) == bool(before)


def test_a_whole_hash_and_a_class_in_another_case_are_understood(source, tmp_path_factory):
    (image,) = audit(source).splits["val"]
    entry = f"{{image: x, sha256: '{image.sha256.upper()}', now: [Cat, 1, 2, 30, 40]}}"
    path = write(tmp_path_factory.mktemp("fixes") / "f", f"yoloforge_fixes: 1\nfixes: [{entry}]")
    assert contents(audit(source, fixes=read_fixes(path)))["val", "4.png"][0] == ("cat", DOG.box)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("yoloforge_fixes: 2", "too new"),
        ("- {image: a.jpg, drop: true}", "should hold `yoloforge_fixes: 1`"),
        ("yoloforge_fixes: 1\nfixes: [{image: a.jpg}]", "number 1: should have an `image`, and"),
        ("yoloforge_fixes: 1\nfixes: [{image: a.jpg, was: [a, 1, 2, 3, 4], new: []}]", "number 1"),
        ("yoloforge_fixes: 1\nfixes: [{image: a.jpg, now: [a, 1, 2]}]", "`now` should be"),
        ("yoloforge_fixes: 1\nfixes: [{image: a.jpg, drop: true, sha256: 12e4}]", "in quotes"),
    ],
)
def test_a_mistake_in_the_file_names_the_cause(tmp_path, text, cause):
    with pytest.raises(DatasetError, match=cause):
        read_fixes(write(tmp_path / "fixes.yaml", text))


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_exported_labels_read_back_as_they_were_ingested(tmp_path, label_format):
    source = tmp_path / "source"
    write_voc(source, random_images(0))
    wanted = contents(audit(source))
    dataset = ingest(source, tmp_path / "dataset")
    shutil.rmtree(source)
    export_dataset([Split(dataset, name) for name in SPLITS], label_format, tmp_path / "out")
    result = audit(tmp_path / "out")
    assert result.format == label_format and contents(result) == wanted
