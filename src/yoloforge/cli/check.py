"""`check`."""

from pathlib import Path

from yoloforge import console
from yoloforge.config import FormatName
from yoloforge.data.audit import audit
from yoloforge.data.records import SPLITS
from yoloforge.data.writing import coco_labels
from yoloforge.errors import YoloforgeError
from yoloforge.files import write_json
from yoloforge.stages.ingest import show


def check(
    path: Path,
    images: Path | None,
    format_name: FormatName | None,
    coco: Path | None,
    as_json: bool,
) -> None:
    outputs = {split: coco / f"{split}.json" for split in SPLITS} if coco else {}
    for output in outputs.values():
        if output.resolve().is_relative_to(path.resolve()):
            raise YoloforgeError(f"--coco {coco} would write into the dataset; use another folder")
        if output.exists() and b'"yoloforge_format"' not in output.read_bytes():
            raise YoloforgeError(f"--coco {coco} would overwrite {output}; use another folder")
    result = audit(path, images, format_name)
    for split, output in outputs.items():
        write_json(output, coco_labels(result, split), indent=None)
    if as_json:
        console.emit_json(result.summary())
        return
    show(result)
    if result.findings:
        console.say("Add --json for every finding.")
    if coco:
        console.say(f"Wrote the mended labels to {coco}.")
    console.say("The dataset is fit to train on. Next: yoloforge init DIR --data ...")
