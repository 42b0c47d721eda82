import json
import re

import numpy as np
import pytest
from support import audit, coco_document, easy_dataset, picture, shared, write
from writers import (
    SPLITS,
    add_image,
    boxes_of,
    contents,
    counts,
    found,
    kinds,
    random_images,
    scene,
    splits_of,
    voc_xml,
    write_coco,
    write_voc,
)

from yoloforge.data.shard_writer import coco_labels
from yoloforge.errors import DatasetError
from yoloforge.evaluation.coco_scores import score


@pytest.mark.parametrize(
    ("name", "wanted", "removed"),
    [
        ("bccd", [(205, 2805), (87, 1138), (72, 945)], [1, 1, 0]),
        ("aquarium", [(448, 3324), (127, 909), (63, 584)], [0, 0, 2]),
        ("formats/chess_coco", [(4, 59), (2, 13), (2, 15)], [0, 0, 0]),
    ],
)
def test_real_datasets_have_their_published_counts(name, wanted, removed):
    result = audit(shared(f"datasets/{name}"))
    assert counts(result) == [(i, b - n) for (i, b), n in zip(wanted, removed, strict=True)]
    assert len([f for f in result.findings if re.search("removed|left out", f.message)]) == sum(
        removed
    )
    assert "pieces" not in result.classes  # Roboflow's dummy parent


def test_bccd_has_one_field_of_view_in_train_and_in_val():
    (leak,) = found(audit(shared("datasets/bccd")), "leak")
    assert (leak.file, leak.other) == tuple(f"JPEGImages/BloodImage_000{n}.jpg" for n in (37, 38))


def test_real_polygons_and_a_real_table_are_read_whole():
    (train, val, test) = counts(audit(shared("datasets/formats/pothole_polygons")))
    assert val == (4, 17) and np.add(train, test).tolist() == [6, 9]
    table = audit(shared("datasets/formats/bccd_csv"))
    assert np.sum(counts(table), 0).tolist() == [12, 218]
    assert ("WBC", (260, 177, 491, 376)) in boxes_of(table)


def test_one_set_of_labels_reads_alike_in_six_formats():
    root = shared("datasets/formats/voc100")
    names = ("voc", "coco", "cvat", "darknet", "labelme", "openimages")
    results = [audit(root / name, root / "images") for name in names]
    voc, *others = map(contents, results)
    assert len(voc) == 100 and sum(map(len, voc.values())) == 273
    assert (
        sum(x.crowd for split in results[0].splits.values() for i in split for x in i.labels) == 38
    )
    for other in others:
        assert other.keys() == voc.keys()
        for key, labels in voc.items():
            assert [name for name, _ in other[key]] == [name for name, _ in labels]
            assert np.allclose([b for _, b in other[key]], [b for _, b in labels], 0, atol=0.01)
    with pytest.raises(DatasetError, match=r"coco and yolo .* disagree; choose with --format"):
        audit(root)  # only VOC marks the difficult boxes


def test_the_sources_image_and_category_ids_are_kept(tmp_path):
    files = {40: "001.jpg", 3: "1.png", 12: "a/x.jpg", 9: "b/x.jpg"}
    classes = {0: "cat", 7: "dog", 90: "eel"}
    for split, order in zip(SPLITS, ([0, 7, 90], [90, 0, 7], [7, 90, 0]), strict=True):
        for number, file in files.items():
            picture(tmp_path / split / file, (64, 48 + number), seed=[number, *order])
        images = [(number, file, (64, 48 + number)) for number, file in files.items()]
        annotations = [(n, k, (n, 2, 20, 9 + k // 7), 0) for n in files for k in classes]
        document = coco_document(images, annotations, {k: classes[k] for k in order})
        write(tmp_path / split / "_annotations.coco.json", document)

    labels = coco_labels(audit(tmp_path), "test")
    assert {i["id"]: i["file_name"] for i in labels["images"]} == {
        n: f"test/{f}" for n, f in files.items()
    }
    assert {c["id"]: c["name"] for c in labels["categories"]} == classes
    assert (
        score(document, [entry | {"score": 1} for entry in labels["annotations"]]).scores["ap"] == 1
    )


def test_classes_are_merged_by_name_where_files_number_them_differently(tmp_path):
    for split, classes in (
        ("train", {1: "cat", 2: "dog"}),
        ("val", {1: "dog", 2: "eel"}),
        ("test", {5: "cat"}),
    ):
        picture(tmp_path / f"{split}.png")
        boxes = [(1, k, (k, 0, 9, 9), 0) for k in classes]
        write(
            tmp_path / f"{split}.json",
            coco_document([(1, f"{split}.png", (64, 48))], boxes, classes),
        )
    result = audit(tmp_path)
    assert result.classes == {"cat": 1, "dog": 2, "eel": 3}
    assert [entry["category_id"] for entry in coco_labels(result, "val")["annotations"]] == [2, 3]


@pytest.fixture
def yolo(tmp_path):
    return easy_dataset(tmp_path, {"train": 3, "val": 2, "test": 2})


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n\n" + text.replace("\n", " \n\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", ","),
        lambda text: text.replace(" ", ", "),
        lambda text: text.replace(".", ","),
        lambda text: text.replace(".", ",").replace(" ", ";"),
        lambda text: re.sub(r"(?m)^(\d)", r"\1.0", text),
        lambda text: re.sub(r"(\d\.\d+)", r'"\1"', text).replace(" ", ",").replace(".", ","),
        lambda text: "2024 survey, batch 3\n" + text,
        lambda text: "class x_center y_center width height\n" + text,
    ],
)
def test_yolo_rows_are_read_however_people_save_them(yolo, resave):
    clean = contents(audit(yolo))
    for path in yolo.glob("labels/*/*.txt"):
        path.write_text(resave(path.read_text()), "utf-8")
    assert contents(audit(yolo)) == clean


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 0.5 0.5 0.2", "4 values"),
        ("0 0.5 0.5 0.2 0.2 0.93", "6 values"),
        ("0 0.5 oops 0.2 0.2", "not a row of numbers"),
        ("red 0.5 0.5 0.2 0.2", "not a row of numbers"),
        ("2 0.5 0.5 0.2 0.2", r"class 2 is outside 0\.\.1"),
        ("0 32 24 10 10", "fractions"),
        ("0 nan 0.5 0.2 0.2", "fractions"),
    ],
)
def test_a_bad_label_row_names_its_file_line_and_cause(yolo, row, cause):
    for name in ("train/train1.txt", "val/val0.txt"):
        write(yolo / "labels" / name, f"0 0.5 0.5 0.2 0.2\n{row}\n")
    with pytest.raises(DatasetError, match=rf"(?s)train1\.txt:2: .*{cause}.*val0\.txt:2"):
        audit(yolo)


def test_empty_and_missing_label_files_are_counted_apart(yolo):
    write(yolo / "labels/train/train0.txt", "")
    (yolo / "labels/train/train1.txt").unlink()
    (yolo / "images/val/val0.png").unlink()
    result = audit(yolo)
    assert kinds(result) == ["empty_label_file", "missing_image", "missing_label_file"]
    assert counts(result) == [(3, 2), (1, 2), (2, 4)]


def test_labels_never_cross_splits_where_names_repeat(tmp_path):
    write(tmp_path / "classes.txt", "cat")
    for split in ("train", "test"):
        picture(tmp_path / "images" / split / "2.png", seed=len(split))
        write(tmp_path / "labels" / split / "2.txt", "0 0.5 0.5 0.5 0.5")
    picture(tmp_path / "images/test/1.png")
    write(tmp_path / "labels/train/1.txt", "0 0.5 0.5 0.5 0.5")
    assert contents(audit(tmp_path))["test", "1.png"] == []


def test_a_yaml_that_validates_on_its_training_images_gets_a_real_val_split(tmp_path):
    easy_dataset(tmp_path, {"all": 30})
    write(tmp_path / "data.yaml", "train: images/all\nval: images/all\nnames: {0: red, 1: green}")
    result = audit(tmp_path)
    assert sum(images for images, _ in counts(result)) == 30 and counts(result)[1][0] > 0
    assert kinds(result) == ["repeated_split"]


def test_lists_of_images_give_the_splits(tmp_path):
    easy_dataset(tmp_path, {"all": 5})
    for split, numbers in (("train2017", [0, 1]), ("valid_list", [2]), ("test", [3])):
        write(
            tmp_path / f"{split}.txt", "".join(f"/home/me/images/all/all{n}.png\n" for n in numbers)
        )
    result = audit(tmp_path)
    assert [split for split, _ in sorted(contents(result), key=lambda key: key[1])] == [
        "train",
        *SPLITS,
    ]
    assert kinds(result) == ["unlisted_image"]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("a.xml", voc_xml("a.png", (64, 48), [("cat", (1, 2, "x", 9))]), "xmax> is 'x'"),
        ("a.xml", "<annotation><object>", "no element found"),
        ("a.json", '{"images": [{"id": 1, "file_na', "not valid JSON"),
        ("a.json", '{"images": [], "annotations": [', "not valid JSON"),
        ("a.json", '{"images": [], "annotations": []}', "'categories' is missing"),
        (
            "a.json",
            json.dumps(
                coco_document([(1, "a.png", (64, 48))], [(1, 2, (0, 0, 5, 5), 0)], {1: "c"})
            ),
            "category_id 2",
        ),
        (
            "a.json",
            json.dumps(coco_document([(1, "b.png", (64, 48))], [], {1: "c"})),
            "most images are missing",
        ),
        (
            "a.json",
            json.dumps(
                coco_document([(1, "a.png", (64, 48))], [(1, 1, (0.1, 0.1, 0.5, 0.5), 0)], {1: "c"})
            ),
            "in pixels",
        ),
        ("a.txt", "0 0.5 0.5 0.2 0.2", "class names"),
        ("a.md", "", "found no labels as coco, yolo"),
        ("a.txt", "", "no label file has a row"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, file, text, cause):
    picture(tmp_path / "a.png")
    write(tmp_path / file, text)
    with pytest.raises(DatasetError, match=cause):
        audit(tmp_path)


def test_the_demo_is_a_function_of_its_recipe(tmp_path):
    def demo(seed, train):
        images = {"train": train, "val": 2, "test": 2}
        result = audit(
            write(tmp_path / "demo.yaml", {"yoloforge_demo": 1, "seed": seed, "images": images})
        )
        assert kinds(result) == []
        return [
            image.sha256 for split in ("test", "val", "train") for image in result.splits[split]
        ]

    assert demo(0, 3) == demo(0, 4)[:-1] and len({*demo(0, 3), *demo(1, 3)}) == 14


def test_a_label_file_may_be_named_like_a_licence(yolo):
    for kind, suffix in (("images", "png"), ("labels", "txt")):
        folder = yolo / kind / "train"
        (folder / f"train0.{suffix}").rename(folder / f"license_plate.{suffix}")
    write(yolo / "LICENSE.txt", "Version 2.0")
    write(yolo / "other.yaml", "a: !odd [")
    result = audit(yolo)
    assert counts(result)[0] == (3, 6) and kinds(result) == []


@pytest.mark.parametrize("text", ["0 nan nan nan nan\n0 0.5 0.5 0.2 0.2", "0", "not a label"])
def test_a_bad_first_row_is_not_taken_for_a_heading(yolo, text):
    write(yolo / "labels/train/train0.txt", text)
    with pytest.raises(DatasetError, match=r"train0\.txt:1"):
        audit(yolo)


@pytest.mark.parametrize(
    "names",
    [
        ("train_v2", "val_v2"),
        ("train", "val_clean"),
        ("trainset", "eval"),
        ("instances_train", "val"),
    ],
)
def test_given_splits_are_kept_under_the_names_that_people_give_them(tmp_path, names):
    for name in names:
        picture(tmp_path / f"images/{len(name)}.png")
        images = [(1, f"{len(name)}.png", (64, 48))]
        write(tmp_path / f"{name}.json", coco_document(images, [(1, 1, (0, 0, 9, 9), 0)], {1: "c"}))
    assert ("val", f"{len(names[1])}.png") in contents(audit(tmp_path))


def test_a_folder_of_test_tubes_is_no_split(tmp_path):
    result = audit(easy_dataset(tmp_path, {"beakers": 10, "test_tubes": 10}))
    assert any("test_tubes" in image.file for image in result.splits["train"])


def test_a_val_folder_inside_the_train_folder_is_kept(tmp_path):
    easy_dataset(tmp_path, {"a": 9, "b": 3})
    write(tmp_path / "data.yaml", "train: images\nval: images/b\nnames: [red, green]")
    assert [file for split, file in contents(audit(tmp_path)) if split == "val"] == [
        "b0.png",
        "b1.png",
        "b2.png",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: images/typo\nval: images/b\nnames: [red, green]", "images/typo: has no images"),
        ("val: images/a\ntest: images/b\nnames: [red, green]", "none to train on"),
        ("names: 3", "must list the names"),
        ("nc: 3\nnames: [red, green]", "counts 3 classes, but data.yaml names 2"),
    ],
)
def test_a_mistake_in_the_yaml_stops_the_run(tmp_path, text, cause):
    write(easy_dataset(tmp_path, {"a": 3, "b": 3}) / "data.yaml", text)
    with pytest.raises(DatasetError, match=cause):
        audit(tmp_path)


@pytest.mark.parametrize("format_name", ["coco", "yolo"])
def test_the_labels_of_a_missing_image_do_not_go_to_its_namesake(tmp_path, format_name):
    listed = ["cam1/1.png", "cam1/3.png", "cam1/2.png"]
    for file in (*listed[:2], "cam2/2.png"):
        picture(tmp_path / "images" / file)
    write(tmp_path / "classes.txt", "c")
    for file in listed:
        write(tmp_path / "labels" / f"{file[:-4]}.txt", "0 0.5 0.5 0.5 0.5")
    images = [(n, file, (64, 48)) for n, file in enumerate(listed)]
    boxes = [(n, 1, (0, 0, 9, 9), 0) for n in range(3)]
    write(tmp_path / "all.json", coco_document(images, boxes, {1: "c"}))
    result = audit(tmp_path, None, format_name)
    assert sum(boxes for _, boxes in counts(result)) == 2 and "missing_image" in kinds(result)


def test_an_accent_typed_in_two_ways_is_one_class(tmp_path):
    for split, name in zip(SPLITS, ("caf\u00e9", "cafe\u0301", "caf\u00e9"), strict=True):
        picture(tmp_path / split / "a.png", seed=len(split))
        write(tmp_path / split / "a.xml", voc_xml("a.png", (64, 48), [(name, (1, 1, 9, 9))]))
    assert list(audit(tmp_path).classes) == ["caf\u00e9"]


def test_a_project_in_the_datasets_folder_is_not_data(yolo):
    source = write(yolo / "data.yaml", "names: [red, green]")
    clean = contents(audit(yolo))
    write(yolo / "dvc.yaml", "")
    write(yolo / "params.yaml", "")
    picture(yolo / "reports/batch.jpg")
    assert contents(audit(source)) == clean


def test_a_split_with_no_boxes_is_reported(yolo):
    for path in yolo.glob("labels/test/*"):
        path.unlink()
    assert "unlabelled_split" in kinds(audit(yolo))


@pytest.mark.parametrize(
    "text", ["Classes\n\nred\ngreen\n", "0 red\n1 green", "1: green\n0: red", '"red";\n"green";']
)
def test_lists_of_names_are_read_however_people_write_them(yolo, text):
    write(yolo / "classes.txt", text)
    assert audit(yolo).classes == {"red": 0, "green": 1}


def test_a_first_name_that_could_be_a_title_is_refused(yolo):
    write(yolo / "classes.txt", "label\nred\ngreen")
    with pytest.raises(DatasetError, match="'label', could be a title or class 0"):
        audit(yolo)


def test_every_kind_of_fault_is_listed_however_many_another_has(yolo):
    write(yolo / "labels/train/train0.txt", "7 0.5 0.5 0.2 0.2\n" * 100)
    write(yolo / "labels/val/val1.txt", "0 32 24 10 10")
    with pytest.raises(DatasetError, match=r"(?s)class 7 .* 95 more.*val1\.txt:1: .*fractions"):
        audit(yolo)


def test_folders_of_masks_or_unlabelled_images_are_not_background(yolo):
    clean = contents(audit(yolo))
    picture(yolo / "masks/train/train0.png", seed=1)
    picture(yolo / "to do/new.png")
    picture(yolo / "images/train/backgrounds/wall.png")
    result = audit(yolo)
    assert contents(result) == clean | {("train", "wall.png"): []}
    assert kinds(result) == ["missing_label_file", "unlisted_image", "unlisted_image"]


def test_a_yaml_for_another_layout_keeps_the_folders_splits(yolo):
    clean = contents(audit(yolo))
    write(yolo / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [red, green]")
    assert contents(audit(yolo)) == clean


def test_vocs_masks_do_not_take_the_place_of_its_images(tmp_path):
    write_voc(tmp_path, random_images(0))
    clean = contents(audit(tmp_path))
    picture(tmp_path / "SegmentationClass/photo 0.v2.bmp")
    write(tmp_path / "ImageSets/Segmentation/val.txt", "photo 0.v2")
    assert contents(audit(tmp_path)) == clean


def test_of_two_coco_files_that_disagree_the_user_names_one(tmp_path):
    write_coco(tmp_path, random_images(0))
    chosen = tmp_path / "annotations/instances_train2017.json"
    write(chosen.with_name("old_train.json"), json.loads(chosen.read_text()) | {"annotations": []})
    with pytest.raises(DatasetError, match=r"'annotations/old_train\.json'; give one file"):
        audit(tmp_path)
    result = audit(chosen)
    assert len(contents(result)) == 3 and len(found(result, "unlisted_image")) == 6


def test_a_class_folder_called_train_does_not_override_its_split(tmp_path):
    for seed, folder in enumerate(["train/test_tube", "val/train", "test/train", "train/val"]):
        add_image(tmp_path, f"{folder}/{seed}.png", scene(seed))
    assert splits_of(audit(tmp_path)) == {
        "0.png": "train",
        "1.png": "val",
        "2.png": "test",
        "3.png": "val",
    }


def test_a_missing_val_image_is_not_taken_from_train(tmp_path):
    for split, files in (("train", "1"), ("val", "23")):
        images = [(int(n), f"{n}.png", (64, 48)) for n in files]
        boxes = [(int(n), 1, (0, 0, 9, 9), 0) for n in files]
        write(tmp_path / f"{split}.json", coco_document(images, boxes, {1: "c"}))
    for file in ("train/1.png", "val/2.png", "train/3.png"):
        picture(tmp_path / file)
    assert splits_of(audit(tmp_path)) == {"1.png": "train", "2.png": "val"}
    (tmp_path / "val/2.png").rename(tmp_path / "val/9.png")
    picture(tmp_path / "train/4.png")
    with pytest.raises(DatasetError, match="images are missing"):
        audit(tmp_path)


def test_another_trainers_predictions_are_no_labels(yolo):
    (yolo / "labels/test/test0.txt").unlink()
    clean = contents(audit(yolo))
    write(yolo / "runs/detect/predict/labels/test0.txt", "0 0.5 0.5 0.2 0.2")
    picture(yolo / "runs/detect/val/confusion_matrix.png")
    picture(yolo / "masks/val/x.png")
    assert contents(audit(yolo)) == clean


def test_vocs_lists_are_matched_by_path(tmp_path):
    for seed, clip in enumerate("abc"):
        picture(tmp_path / f"JPEGImages/{clip}/0.png", seed=seed)
        write(tmp_path / f"Annotations/{clip}/0.xml", voc_xml("", (64, 48), [("c", (1, 1, 9, 9))]))
    write(tmp_path / "train_list.txt", "a/0")
    write(tmp_path / "val2017.txt", "b/0")
    files = [[image.file for image in images] for images in audit(tmp_path).splits.values()]
    assert files == [["JPEGImages/a/0.png"], ["JPEGImages/b/0.png"], []]


def test_the_yamls_path_chooses_among_versions_and_other_names_are_refused(tmp_path):
    for version, count in (("v1", 1), ("v2", 2)):
        easy_dataset(tmp_path / version, {"train": count, "val": 1, "test": 1})
    lines = "path: v2", *(f"{split}: images/{split}" for split in SPLITS), "names: [green, red]"
    source = write(tmp_path / "data.yaml", "\n".join(lines))
    assert {i.file[:2] for images in audit(source).splits.values() for i in images} == {"v2"}
    with pytest.raises(DatasetError, match=r"classes\.txt: names other classes than data\.yaml"):
        audit(tmp_path)


def test_with_only_a_list_for_test_the_rest_trains(tmp_path):
    write(easy_dataset(tmp_path, {"all": 9}) / "test.txt", "images/all/all0.png")
    splits = splits_of(audit(tmp_path))
    assert len(splits) == 9 and [f for f in splits if splits[f] == "test"] == ["all0.png"]
