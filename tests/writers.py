"""Writers of datasets as each labelling tool saves them, and views of what the audit read."""

import csv
import json
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image
from support import coco_document, picture, write, yolo_rows

NAMES = ["car (parked)", 'dog, "old" & <big>', "héron"]
SPLITS = ("train", "val", "test")
_ABOUT_BALANCE = {"absent_class", "made_split", "rare_class", "unused_class"}


def contents(result):
    """Return each image's sorted (class, box) pairs, by its split and file name."""
    return {
        (split, image.file.rpartition("/")[2]): sorted((x.name, x.box) for x in image.labels)
        for split, images in result.splits.items()
        for image in images
    }


def boxes_of(result):
    return sorted(label for labels in contents(result).values() for label in labels)


def counts(result):
    """Return each split's numbers of images and of boxes."""
    return [tuple(split.values()) for split in result.summary()["splits"].values()]


def kinds(result):
    """Return the findings' kinds, without those that any handful of images has."""
    return sorted(f.kind for f in result.findings if f.kind not in _ABOUT_BALANCE)


def found(result, kind):
    """Return the findings of one kind."""
    return [finding for finding in result.findings if finding.kind == kind]


def splits_of(result):
    return {file: split for split, file in contents(result)}


def scene(seed, size=(160, 120)):
    """Return an image that is smooth, as a photograph is, and unlike that of any other seed."""
    clouds = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    return Image.fromarray(clouds).resize(size, Image.Resampling.BICUBIC)


def add_image(folder, file, image, rows="0 0.5 0.5 0.4 0.4", **options):
    """Add an image to a YOLO dataset that has each label file beside its image."""
    write(folder / "classes.txt", "cat\ndog")
    write((folder / file).with_suffix(".txt"), rows)
    image.save(folder / file, **options)


def random_images(seed, count=9):
    """Return {(split, file): (size, boxes)}, with corners on quarters of a pixel."""
    rng = np.random.default_rng(seed)
    images = {}
    for index in range(count):
        size = tuple(rng.integers(20, 90, 2).tolist())
        boxes = []
        for _ in range(rng.integers(index < 3, 4)):
            (x1, x2), (y1, y2) = (
                sorted((rng.choice(np.arange(4, 4 * s + 1), 2, replace=False) / 4).tolist())
                for s in size
            )
            boxes.append((NAMES[rng.integers(3)], (x1, y1, x2, y2)))
        images[SPLITS[index % 3], f"photo {index}.v2.png"] = size, boxes
    return images


def voc_xml(file, size, boxes):
    objects = "".join(
        f"<object>\n<name>{escape(name)}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, (x1, y1, x2, y2) in boxes
    )
    dimensions = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n<filename>{file}</filename>{dimensions}{objects}</annotation>"


def write_voc(folder, images):
    for split in SPLITS:
        stems = [file[:-4] for part, file in images if part == split]
        write(folder / "ImageSets/Main" / f"{split}.txt", "\n".join(stems))
        write(folder / "ImageSets/Main" / f"dog_{split}.txt", "000005 -1\n000007  1\n")
    for (_, file), (size, boxes) in images.items():
        picture(folder / "JPEGImages" / file, size)
        write(folder / "Annotations" / f"{file[:-4]}.xml", voc_xml(file, size, boxes))


def write_yolo(folder, images):
    paths = "train: ../train/images\nval: C:\\me\\valid\\images\n"
    write(folder / "data.yaml", f"{paths}names: {NAMES}")
    for (split, file), (size, boxes) in images.items():
        subfolder = folder / {"val": "valid"}.get(split, split)
        picture(subfolder / "images" / file, size)
        write(subfolder / "labels" / f"{file[:-4]}.txt", yolo_rows(boxes, size, NAMES))


def write_darknet(folder, images):
    write(folder / "obj.names", "\n".join(NAMES))
    write(folder / "obj.data", "classes = 3\ntrain = data/a.txt\nvalid = data/b.txt\n")
    for split, name in zip(SPLITS, ("a", "b", "test"), strict=True):
        files = [f"/home/me/data/obj/{file}\n" for part, file in images if part == split]
        write(folder / f"{name}.txt", "".join(files))
    for (_, file), (size, boxes) in images.items():
        picture(folder / "obj" / file, size)
        write(folder / "obj" / f"{file[:-4]}.txt", yolo_rows(boxes, size, NAMES))


def write_coco(folder, images):
    for split in SPLITS:
        members = [(file, *rest) for (name, file), rest in images.items() if name == split]
        annotations = [
            (number, NAMES.index(name), (x1, y1, x2 - x1, y2 - y1), 0)
            for number, (_, _, boxes) in enumerate(members)
            for name, (x1, y1, x2, y2) in boxes
        ]
        entries = [(number, file, size) for number, (file, size, _) in enumerate(members)]
        document = coco_document(entries, annotations, dict(enumerate(NAMES)))
        write(folder / f"annotations/instances_{split}2017.json", json.dumps(document, indent=1))
        write(folder / f"annotations/captions_{split}2017.json", document | {"annotations": [{}]})
        for file, size, _ in members:
            picture(folder / f"{split}2017" / file, size)


def write_cvat(folder, images):
    labels = "".join(f"<label><name>{escape(name)}</name></label>" for name in NAMES)
    lines = [f"<annotations><meta><project><labels>{labels}</labels></project></meta>"]
    for (split, file), (size, boxes) in images.items():
        subset = {"train": "Train", "val": "Validation", "test": "Test"}[split]
        picture(folder / "images" / subset / file, size)
        lines.append(
            f'<image name="{file}" subset="{subset}" width="{size[0]}" height="{size[1]}">'
        )
        lines += [
            f'<box label={quoteattr(name)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>'
            for name, (x1, y1, x2, y2) in boxes
        ]
        lines.append("</image>")
    write(folder / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def labelme_document(file, size, shapes):
    return {"shapes": shapes, "imagePath": file, "imageWidth": size[0], "imageHeight": size[1]}


def write_labelme(folder, images):
    for (split, file), (size, boxes) in images.items():
        picture(folder / split / file, size)
        shapes = [  # drawn from the bottom left
            {"label": name, "points": [[x1, y2], [x2, y1]], "shape_type": "rectangle"}
            for name, (x1, y1, x2, y2) in boxes
        ]
        document = labelme_document(f"..\\old\\{file}", size, shapes)
        write(folder / split / f"{file[:-4]}.json", json.dumps(document, indent=1))


def label_studio_result(name, size, box, **more):
    x1, y1, x2, y2 = (100 * np.array(box) / (size * 2)).tolist()
    value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rectanglelabels": [name]}
    return {"original_width": size[0], "original_height": size[1], "value": value | more}


def write_label_studio(folder, images):
    tasks = {split: [] for split in SPLITS}
    for (split, file), (size, boxes) in images.items():
        picture(folder / "images" / file, size)
        results = [label_studio_result(name, size, box) for name, box in boxes]
        tasks[split].append(
            {
                "data": {"image": f"/data/upload/3/0f3a1b2c-{file.replace(' ', '%20')}"},
                "annotations": [{"result": results}],
                "predictions": [{"result": [label_studio_result("ghost", size, (1, 1, 9, 9))]}],
            }
        )
    for split, members in tasks.items():
        write(folder / f"{split}.json", json.dumps(members, indent=1))


def _write_tables(folder, images, name, header, cells, **dialect):
    tables = {split: [header.split()] for split in SPLITS}
    for (split, file), (size, boxes) in images.items():
        picture(folder / "images" / file, size)
        tables[split] += [cells(file, size, *box) for box in boxes] or [[file]]
    for split, rows in tables.items():
        with (folder / name.format(split)).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, **dialect).writerows(rows)


def write_csv(folder, images, mark=".", **dialect):
    def cells(file, size, name, box):
        return [file, *size, name, *(str(value).replace(".", mark) for value in box)]

    header = "filename width height class xmin ymin xmax ymax"
    _write_tables(folder, images, "{}_labels.csv", header, cells, **dialect)


def write_open_images(folder, images):
    def cells(file, size, name, box):
        x1, y1, x2, y2 = (np.array(box) / (size * 2)).tolist()
        return [file[:-4], "xclick", f"/m/0{NAMES.index(name)}", x1, x2, y1, y2, -1]

    header = "ImageID Source LabelName XMin XMax YMin YMax IsGroupOf"
    _write_tables(folder, images, "{}-annotations-bbox.csv", header, cells)
    with (folder / "class-descriptions-boxable.csv").open(
        "w", newline="", encoding="utf-8"
    ) as file:
        csv.writer(file).writerows((f"/m/0{number}", name) for number, name in enumerate(NAMES))


WRITERS = {
    write_coco: "coco",
    write_yolo: "yolo",
    write_darknet: "yolo",
    write_voc: "voc",
    write_cvat: "cvat",
    write_labelme: "labelme",
    write_label_studio: "label-studio",
    write_csv: "csv",
    write_open_images: "csv",
}
