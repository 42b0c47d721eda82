import json
import re

import numpy as np
import pytest
from support import audit, coco_document, easy_dataset, picture, shared, write, yolo_rows

from yoloforge.data.writing import coco_labels
from yoloforge.errors import DatasetError
from yoloforge.evaluation.scoring import score

NAMES = ["car (parked)", "dog", "héron"]
SPLITS = ("train", "val", "test")


def contents(result):
    return {
        (split, image.record.file.rpartition("/")[2]): sorted((x.name, x.box) for x in image.labels)
        for split, images in result.splits.items()
        for image in images
    }


def counts(result):
    return [tuple(split.values()) for split in result.summary()["splits"].values()]


def kinds(result):
    return sorted(finding.kind for finding in result.findings if finding.kind != "made_split")


def voc_xml(file, size, boxes):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, (x1, y1, x2, y2) in boxes
    )
    dimensions = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{file}</filename>{dimensions}{objects}</annotation>"


def write_voc(folder, images):
    for split in SPLITS:
        stems = [file[:-4] for own, file in images if own == split]
        write(folder / "ImageSets/Main" / f"{split}.txt", "\n".join(stems))
    for (_, file), (size, boxes) in images.items():
        picture(folder / "JPEGImages" / file, size)
        write(folder / "Annotations" / f"{file[:-4]}.xml", voc_xml(file, size, boxes))


def write_yolo(folder, images):
    write(
        folder / "data.yaml", f"train: ../train/images\nval: C:\\me\\valid\\images\nnames: {NAMES}"
    )
    for (split, file), (size, boxes) in images.items():
        own = folder / {"val": "valid"}.get(split, split)
        picture(own / "images" / file, size)
        write(own / "labels" / f"{file[:-4]}.txt", yolo_rows(boxes, size, NAMES))


def write_coco(folder, images):
    for split in SPLITS:
        own = [(file, *rest) for (name, file), rest in images.items() if name == split]
        annotations = [
            (number, NAMES.index(name), (x1, y1, x2 - x1, y2 - y1), 0)
            for number, (_, _, boxes) in enumerate(own)
            for name, (x1, y1, x2, y2) in boxes
        ]
        entries = [(number, file, size) for number, (file, size, _) in enumerate(own)]
        document = coco_document(entries, annotations, dict(enumerate(NAMES)))
        write(folder / "annotations" / f"instances_{split}2017.json", document)
        write(
            folder / "annotations" / f"captions_{split}2017.json", document | {"annotations": [{}]}
        )
        for file, size, _ in own:
            picture(folder / f"{split}2017" / file, size)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("writer", [write_coco, write_voc, write_yolo])
def test_random_datasets_are_read_back(tmp_path, writer, seed):
    rng, images = np.random.default_rng(seed), {}
    for index in range(9):
        size, boxes = tuple(rng.integers(20, 90, 2).tolist()), []
        for _ in range(rng.integers(index == 0, 4)):
            (x1, x2), (y1, y2) = (
                sorted(rng.choice(s + 1, 2, replace=False).tolist()) for s in size
            )
            boxes.append((NAMES[rng.integers(3)], (x1, y1, x2, y2)))
        images[SPLITS[index % 3], f"photo {index}.v2.png"] = size, boxes
    writer(tmp_path, images)
    result = audit(tmp_path)
    assert result.format == writer.__name__.removeprefix("write_")
    assert contents(result) == {key: sorted(boxes) for key, (_, boxes) in images.items()}


@pytest.mark.parametrize(
    ("name", "wanted", "findings"),
    [
        ("bccd", [(205, 2804), (87, 1137), (72, 945)], ["empty_box"] * 2),
        (
            "aquarium",
            [(448, 3324), (127, 909), (63, 582)],
            ["empty_box"] * 2 + ["empty_label_file"],
        ),
        ("formats/chess_coco", [(4, 59), (2, 13), (2, 15)], []),
    ],
)
def test_real_datasets(name, wanted, findings):
    result = audit(shared(f"datasets/{name}"))
    assert counts(result) == wanted and kinds(result) == findings
    assert "pieces" not in result.classes  # Roboflow's dummy parent


def test_real_polygons_become_boxes():
    (train, val, test) = counts(audit(shared("datasets/formats/pothole_polygons")))
    assert val == (4, 17) and np.add(train, test).tolist() == [6, 9]


def test_one_set_of_labels_reads_alike_in_three_formats():
    root = shared("datasets/formats/voc100")
    voc, *others = (
        contents(audit(root / name, root / "images")) for name in ("voc", "coco", "darknet")
    )
    assert sum(map(len, voc.values())) == 273
    for other in others:
        assert other.keys() == voc.keys()
        for key, labels in voc.items():
            assert [name for name, _ in other[key]] == [name for name, _ in labels]
            assert np.allclose([b for _, b in other[key]], [b for _, b in labels], atol=0.01)
    with pytest.raises(DatasetError, match=r"coco .* and yolo .* and voc .*--format"):
        audit(root)


def test_cases_2_and_3_source_ids_are_kept(tmp_path):
    files = {40: "001.jpg", 3: "1.png", 12: "a/x.jpg", 9: "b/x.jpg"}
    classes = {0: "cat", 7: "dog", 90: "eel"}
    for split, order in zip(SPLITS, ([0, 7, 90], [90, 0, 7], [7, 90, 0]), strict=True):
        for number, file in files.items():
            picture(tmp_path / split / file, (64, 48 + number))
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
        lambda text: "class x_center y_center width height\n" + text,
    ],
)
def test_yolo_rows_as_people_save_them(yolo, resave):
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


def test_case_6_empty_and_missing_label_files_are_counted_apart(yolo):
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
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "Entit"),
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
        ("a.md", "", "found no COCO JSON, YOLO text or VOC XML"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, file, text, cause):
    picture(tmp_path / "a.png"), write(tmp_path / file, text)
    with pytest.raises(DatasetError, match=cause):
        audit(tmp_path)


def test_the_demo_is_a_function_of_its_recipe(tmp_path):
    def demo(seed, train):
        images = {"train": train, "val": 2, "test": 2}
        result = audit(
            write(tmp_path / "demo.yaml", {"yoloforge_demo": 1, "seed": seed, "images": images})
        )
        assert result.findings == []
        return [
            image.sha256 for split in ("test", "val", "train") for image in result.splits[split]
        ]

    assert demo(0, 3) == demo(0, 4)[:-1] and len({*demo(0, 3), *demo(1, 3)}) == 14


def test_a_label_file_may_be_named_like_a_licence(yolo):
    for kind, suffix in (("images", "png"), ("labels", "txt")):
        folder = yolo / kind / "train"
        (folder / f"train0.{suffix}").rename(folder / f"license_plate.{suffix}")
    write(yolo / "LICENSE.txt", "Version 2.0"), write(yolo / "other.yaml", "a: !odd [")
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
    assert any("test_tubes" in image.record.file for image in result.splits["train"])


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
        ("train: images/typo\nval: images/b\nnames: [red, green]", "images/typo has no images"),
        ("val: images/a\ntest: images/b\nnames: [red, green]", "none to train on"),
        ("names: 3", "`names` must list"),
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
        picture(tmp_path / split / "a.png")
        write(tmp_path / split / "a.xml", voc_xml("a.png", (64, 48), [(name, (1, 1, 9, 9))]))
    assert list(audit(tmp_path).classes) == ["caf\u00e9"]


def test_a_project_in_the_datasets_folder_is_not_data(yolo):
    source, clean = write(yolo / "data.yaml", "names: [red, green]"), contents(audit(yolo))
    (
        write(yolo / "dvc.yaml", ""),
        write(yolo / "params.yaml", ""),
        picture(yolo / "reports/batch.jpg"),
    )
    assert contents(audit(source)) == clean


def test_a_split_with_no_boxes_is_reported(yolo):
    for path in yolo.glob("labels/test/*"):
        path.unlink()
    assert "unlabelled_split" in kinds(audit(yolo))
