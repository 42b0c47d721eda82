"""The shapes that CVAT, LabelMe and Label Studio can draw besides an upright box."""

import base64

import pytest
from PIL import Image, ImageDraw
from support import audit, picture, write
from writers import boxes_of, contents, kinds, label_studio_result, labelme_document

SIZE = (200, 100)


@pytest.fixture
def folder(tmp_path):
    return picture(tmp_path / "a.png", SIZE).parent


def rotated_by_pillow(draw, box, pivot, degrees):
    image = Image.new("L", SIZE)
    getattr(ImageDraw.Draw(image), draw)((*box[:2], box[2] - 1, box[3] - 1), 255)
    return pytest.approx(image.rotate(-degrees, center=pivot).getbbox(), abs=1.5)


def test_cvat_shapes_become_upright_boxes(folder):
    shapes = """<box label="a" xtl="60" ytl="40" xbr="120" ybr="60" rotation="30"/>
        <ellipse label="b" cx="90" cy="50" rx="40" ry="10" rotation="60"/>
        <polygon label="c" points="10.5,20;50,5;30,60"/>
        <mask label="d" rle="1, 2" left="5" top="6" width="7" height="8">
          <attribute name="Difficult">true</attribute></mask>
        <points label="e" points="1,2"/><tag label="f"/>"""
    image = f'<image name="a.png" width="200" height="100">{shapes}</image>'
    result = audit(write(folder / "annotations.xml", f"<annotations>{image}</annotations>"))
    assert boxes_of(result) == [
        ("a", rotated_by_pillow("rectangle", (60, 40, 120, 60), (90, 50), 30)),
        ("b", rotated_by_pillow("ellipse", (50, 40, 130, 60), (90, 50), 60)),
        ("c", (10.5, 5, 50, 60)),
        ("d", (5, 6, 12, 14)),
    ]
    assert [x.name for x in result.splits["train"][0].labels if x.crowd] == ["d"]
    assert kinds(result) == ["other_shape"]


def test_cvat_tracks_become_the_boxes_of_frames(tmp_path):
    boxes = "".join(
        f'<box frame="{n}" outside="{int(n == 2)}" xtl="{n}" ytl="2" xbr="20" ybr="30"/>'
        for n in range(3)
    )
    write(tmp_path / "a.xml", f'<annotations><track label="cat">{boxes}</track></annotations>')
    for n in range(3):
        picture(tmp_path / f"images/frame_{n:06}.PNG")
    assert {file: boxes for (_, file), boxes in contents(audit(tmp_path)).items()} == {
        f"frame_{n:06}.PNG": [("cat", (n, 2, 20, 30))] for n in range(2)
    }


@pytest.mark.parametrize("embedded", [False, True])
def test_labelme_shapes_become_upright_boxes(folder, embedded):
    shapes = [
        {"label": "a", "shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"label": "b", "points": [[10, 10], [20, 10], [15, 30]], "group_id": 1},
        {"label": "b", "points": [[40, 5], [60, 10], [50, 20]], "group_id": 1},
        {"label": "b", "points": [[70, 5], [90, 10], [80, 20]], "group_id": None},
        {"label": "c", "shape_type": "point", "points": [[1, 2]]},
    ]
    document = labelme_document("a.png", SIZE, shapes)
    if embedded:
        document["imageData"] = base64.b64encode((folder / "a.png").read_bytes()).decode()
        (folder / "a.png").unlink()
    write(folder / "a.json", document)
    result = audit(folder)
    assert boxes_of(result) == [
        ("a", (45, 45, 55, 55)),
        ("b", (10, 5, 60, 30)),
        ("b", (70, 5, 90, 20)),
    ]
    assert kinds(result) == ["other_shape"]


def test_label_studios_latest_annotation_becomes_upright_boxes(folder):
    size = {"original_width": 200, "original_height": 100}
    results = [
        label_studio_result("a", SIZE, (60, 20, 120, 40), rotation=30),
        size | {"value": {"points": [[5, 10], [25, 10], [10, 50]], "polygonlabels": ["b"]}},
        size | {"id": "r", "value": {"x": 10, "y": 10, "width": 5, "height": 5}},
        size | {"id": "r", "value": {"labels": ["c"]}},
        size | {"value": {"x": 1, "y": 1, "width": 0.3, "keypointlabels": ["d"]}},
        {"value": {"choices": ["daylight"]}},
    ]
    other = [label_studio_result("wrong", SIZE, (1, 1, 9, 9))]
    annotations = [
        {"result": results, "updated_at": "2024-02-01"},
        {"result": other, "updated_at": "2024-01-01"},
        {"result": other, "updated_at": "2024-03-01", "was_cancelled": True},
    ]
    tasks = [
        {"data": {"photo": "/data/local-files/?d=mine/a.png"}, "annotations": annotations},
        {"data": {"image": "s3://bucket/b.png?signed=1"}, "annotations": []},
    ]
    picture(folder / "b.png")
    result = audit(write(folder / "project-1.json", tasks))
    assert boxes_of(result) == [
        ("a", rotated_by_pillow("rectangle", (60, 20, 120, 40), (60, 20), 30)),
        ("b", (10, 10, 50, 50)),
        ("c", (20, 10, 30, 15)),
    ]
    assert kinds(result) == ["other_shape", "several_annotations", "unlisted_image"]


def test_label_studios_short_json_and_yolo_export_find_the_uploaded_image(folder):
    region = label_studio_result("cat", SIZE, (20, 10, 60, 50))["value"]
    write(folder / "min.json", [{"image": "/data/upload/1/0a1b2c3d-a.png", "label": [region]}])
    write(folder / "labels/0a1b2c3d__a.txt", "0 0.2 0.3 0.2 0.4")
    write(folder / "classes.txt", "cat")
    for name in ("label-studio", "yolo"):
        assert boxes_of(audit(folder, format=name)) == [("cat", (20, 10, 60, 50))]
