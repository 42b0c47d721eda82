import shutil

import pytest
from support import audit, coco_document, picture, write
from writers import NAMES, SPLITS, boxes_of, counts, found, random_images, voc_xml, write_voc

from yoloforge.data.shard_writer import coco_labels
from yoloforge.errors import DatasetError


def typed(folder, train, val=None, test=None):
    """Write a VOC dataset, with an image in each split and a box for each name."""
    for split, names in (("train", train), ("val", val or train), ("test", test or train)):
        picture(folder / split / f"{split}.png", (400, 48))
        boxes = [(name, (3 * n, 0, 3 * n + 9, 9)) for n, name in enumerate(names)]
        write(folder / split / f"{split}.xml", voc_xml("", (400, 48), boxes))
    return folder


def declared(folder, names, file="all"):
    """Write a COCO file that declares these classes, and an image with a box for each."""
    picture(folder / f"{file}.png")
    boxes = [(1, number, (number, 0, 9, 9), 0) for number in names]
    write(folder / f"{file}.json", coco_document([(1, f"{file}.png", (64, 48))], boxes, names))
    return folder


@pytest.mark.parametrize(
    ("changes", "classes", "boxes"),
    [
        ({"cat": "lynx"}, {"lynx": 3, "puppy": 5, "dog": 7}, 3),
        ({"puppy": "dog", "cat": None}, {"dog": 7}, 2),
        ({"cat": "dog", "dog": "cat"}, {"dog": 3, "puppy": 5, "cat": 7}, 3),
        ({"dog": "dog", "*": None}, {"dog": 7}, 1),
        ({"puppy": "dog", "*": None}, {"dog": 7}, 2),
        ({"*": "animal"}, {"animal": 3}, 3),
    ],
)
def test_params_rename_merge_and_leave_out_classes(tmp_path, changes, classes, boxes):
    result = audit(declared(tmp_path, {3: "cat", 5: "puppy", 7: "dog"}), classes=changes)
    assert result.classes == classes and counts(result)[0] == (1, boxes)
    assert {name for name, _ in boxes_of(result)} == set(classes) and found(result, "changed_class")


def test_renaming_a_class_changes_nothing_but_its_name(tmp_path):
    write_voc(tmp_path, random_images(0, count=30))
    shutil.rmtree(tmp_path / "ImageSets")  # so that the splits are made
    before = audit(tmp_path)
    after = audit(tmp_path, classes={NAMES[0]: "zebra", NAMES[2]: "ant"})
    assert before.classes == {NAMES[0]: 1, NAMES[1]: 2, NAMES[2]: 3}
    assert list(after.classes.items()) == [("zebra", 1), (NAMES[1], 2), ("ant", 3)]
    for split in SPLITS:
        for key in ("images", "annotations"):
            assert coco_labels(after, split)[key] == coco_labels(before, split)[key] != []


@pytest.mark.parametrize(
    ("changes", "order"),
    [
        ({"ant": "eel", "eel": "ant"}, ["eel", "big_dog", "cat", "ant"]),
        ({"Big Dog": "hound"}, ["ant", "hound", "cat", "eel"]),
        ({"ant": "eel"}, ["big_dog", "cat", "eel"]),
        ({"ant": "zoo", "eel": "zoo"}, ["zoo", "big_dog", "cat"]),
        ({"aardvark": "zoo", "eel": "zoo"}, ["ant", "big_dog", "cat", "zoo"]),
    ],
)
def test_undeclared_classes_are_ordered_by_their_names_in_the_source(tmp_path, changes, order):
    typed(tmp_path, ["eel", "cat", "big_dog", "big_dog", "Big Dog", "ant"], test=["aardvark"])
    assert list(audit(tmp_path, classes=changes).classes) == order


def test_a_change_to_no_class_is_a_mistake(tmp_path):
    with pytest.raises(DatasetError, match="has no class 'pupy'; did you mean 'puppy'"):
        audit(declared(tmp_path, {1: "cat", 2: "puppy"}), classes={"pupy": "dog"})


def test_spellings_that_were_typed_box_by_box_are_merged(tmp_path):
    typed(tmp_path, ["Big Dog", "big_dog", "big_dog", "a", "A"], test=["BIGDOG"] * 9)
    result = audit(tmp_path)
    assert list(result.classes) == ["A", "a", "big_dog"] and not result.test_only_classes
    outcomes = [f.message.split("; ")[1] for f in found(result, "similar_classes")]
    assert sorted(outcomes) == ["kept apart", "merged", "merged"]

    apart = audit(tmp_path, classes={"Big Dog": "Big Dog", "big_dog": "big_dog"})
    assert list(apart.classes) == ["A", "Big Dog", "a", "big_dog"]
    assert list(audit(tmp_path, classes={"big dog": None}).classes) == ["A", "a"]


def test_spellings_in_one_list_stay_apart_and_those_of_two_lists_merge(tmp_path):
    declared(declared(tmp_path, {1: "Dog", 2: "dog", 3: "cat"}, "train"), {1: "Cat"}, "val")
    result = audit(tmp_path)
    assert result.classes == {"Dog": 1, "dog": 2, "cat": 3}
    assert len(found(result, "similar_classes")) == 2


def test_rare_and_absent_classes_are_named_with_an_image(tmp_path):
    result = audit(
        typed(tmp_path, ["cat"] * 30 + ["dog"] * 9 + ["eel"], ["cat", "dog"], ["cat", "fox"])
    )
    assert [(f.kind, f.file, f.message.split(";")[0]) for f in result.findings] == [
        ("absent_class", "train/train.png", "'dog' has no boxes in test"),
        ("absent_class", "train/train.png", "'eel' has no boxes in val or test"),
        (
            "rare_class",
            "train/train.png",
            "'eel' has 1 of the training boxes, and the commonest class 30",
        ),
        ("absent_class", "test/test.png", "'fox' has no boxes in train or val"),
    ]
