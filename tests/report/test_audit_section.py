import base64
import io
import re

from PIL import Image, ImageDraw
from support import audit
from writers import add_image, scene

from yoloforge.data.shard_writer import write_dataset
from yoloforge.data.shards import Split
from yoloforge.report.audit_section import audit_section


def test_findings_are_shown_with_their_images(tmp_path):
    source = tmp_path / "source"
    marked = scene(0, (800, 600))
    ImageDraw.Draw(marked).rectangle((594, 444, 606, 456), "white")
    add_image(source, "train/a.png", marked, "0 0.75 0.75 0.01 0.01")
    add_image(source, "train/b.png", scene(1), "1 0.5 0.5 0.5 0.5\n1 0.2 0.2 0.2 0.2")
    add_image(source, "val/c.png", scene(1).point(lambda v: v // 2))
    add_image(source, "test/d.png", scene(2))
    result = audit(source).at(320)
    write_dataset(result, tmp_path)
    splits = {name: Split(tmp_path, name) for name in result.splits}

    section = audit_section(result.summary(), splits, 320)
    assert list(section["balance"].items()) == [("dog", [2, 0, 0]), ("cat", [1, 1, 1])]
    assert section["small"]["boxes"] == 1
    assert not audit_section(result.summary(), splits, 640)["small"]["boxes"]
    (leak,) = section["kinds"]["leak"]["figures"]
    (small,) = section["kinds"]["small_box"]["figures"]
    assert [panel["file"] for panel in leak["panels"]] == ["val/c.png", "train/b.png"]
    encoded = base64.b64decode(re.sub(".*,", "", small["panels"][0]["url"]))
    crop = Image.open(io.BytesIO(encoded))
    assert crop.size == (128, 96)
    assert min(crop.getpixel((64, 48))) > 240
